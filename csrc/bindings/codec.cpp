// The codec, as Python sees it.
// Locking: the GIL.
#include "bindings/bindings.h"
#include "codec/arrays.h"
#include "codec/unpacker.h"

namespace shmpool {

void bind_codec(py::module_& module) {
  module.def("array_form", [](py::handle array) -> py::object {
    const auto form = ArrayForm::of(array);
    if (!form) return py::none();
    return py::make_tuple(form->ordered, form->dtype, form->strides, form->is_kept);
  });

  py::class_<Packer, std::shared_ptr<Packer>>(module, "Packer")
      .def(py::init<py::handle, const Rules&>())
      .def("add_tensor", &Packer::add_tensor)
      .def("add_storage", &Packer::add_storage)
      .def("write", &Packer::write)
      .def("before_user_code", &Packer::before_user_code)
      .def("settle", &Packer::settle)
      .def("plan", &Packer::plan)
      .def("fill", &Packer::fill)
      .def("redeem_loans", &Packer::redeem_loans)
      .def("place_envelope", &Packer::place_envelope)
      .def("commit", &Packer::commit)
      .def("let_go", &Packer::let_go)
      .def("whole_pickle", &Packer::whole_pickle)
      .def("has_only_values", &Packer::has_only_values)
      .def("size", &Packer::size)
      .def_readonly("destination", &Packer::destination)
      .def_readonly("dtypes", &Packer::dtypes)
      .def_readonly("fallback", &Packer::fallback)
      .def_readonly("uncopied_bytes", &Packer::uncopied_bytes)
      .def_readonly("copied_bytes", &Packer::copied_bytes)
      .def_readonly("shared_bytes", &Packer::shared_bytes)
      .def_readonly("pickled_bytes", &Packer::pickled_bytes);

  py::class_<Unpacker>(module, "Unpacker")
      .def(py::init())
      .def("take", &Unpacker::take)
      .def("open", &Unpacker::open)
      .def("let_go", &Unpacker::let_go)
      .def("held_bytes", &Unpacker::held_bytes)
      .def_readonly("handles_taken", &Unpacker::handles_taken);

  py::class_<Rules>(module, "Rules")
      .def(py::init<uint64_t, py::object, py::object, py::object, py::object>(),
           py::arg("least_value"), py::arg("pool_for_moves"), py::arg("channel_of") = py::none(),
           py::arg("settle") = py::none(), py::arg("reduce_by_program") = py::none())
      .def_readonly("for_batch", &Rules::for_batch);
  module.def("describe_types",
             [](const py::dict& registered, const py::dict& copyreg, const py::dict& plug_ins,
                const py::object& has_hooks, const py::object& token, const py::object& same,
                const py::object& make_pickler) {
               Types::known = new Types{.registered = registered,
                                        .copyreg = copyreg,
                                        .plug_ins = plug_ins,
                                        .look_for_hooks = has_hooks,
                                        .token = token,
                                        .same = same,
                                        .make_pickler = make_pickler};
             });
  module.def("encode", &encode);
}

}  // namespace shmpool

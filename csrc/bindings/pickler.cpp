// Pickling an item into a packer. Most messages are short and have no view, and those must cost no
// more than on stock. So picklers are reused, and their hooks are plain C functions.
// Locking: the GIL.
#include "bindings/packer.h"

namespace shmpool {
namespace {

bool is_watched(py::handle object) {
  static py::handle count;  // no guard, for the reason that Torch::get() gives
  if (!count) count = py::object(py::module_::import("_weakref").attr("getweakrefcount")).release();
  return as_int(checked(PyObject_CallOneArg(count.ptr(), object.ptr()))) > 0;
}

class Pickler {
 public:
  explicit Pickler(const Rules& rules) {
    static PyMethodDef write{
        .ml_name = "write", .ml_meth = hook<&Packer::write>, .ml_flags = METH_O, .ml_doc = nullptr};
    static PyMethodDef reduce{.ml_name = "reduce",
                              .ml_meth = hook<&Packer::reduce>,
                              .ml_flags = METH_O,
                              .ml_doc = nullptr};
    static PyMethodDef is_in_band{.ml_name = "is_in_band",
                                  .ml_meth = hook<&Packer::is_in_band>,
                                  .ml_flags = METH_O,
                                  .ml_doc = nullptr};
    const py::capsule self(this);
    const auto bound = [&](PyMethodDef& method) {
      return checked(PyCFunction_NewEx(&method, self.ptr(), nullptr));
    };
    const py::object pickler = rules.make_pickler(bound(write), bound(reduce), bound(is_in_band));
    dump_ = pickler.attr("dump");
    clear_memo_ = pickler.attr("clear_memo");
  }

  // After an exception, this pickler must not be used again.
  void dump(py::handle item, Packer& packer) {
    packer_ = &packer;
    const auto done =
        py::reinterpret_steal<py::object>(PyObject_CallOneArg(dump_.ptr(), item.ptr()));
    if (failure_) {
      PyErr_Clear();
      std::rethrow_exception(failure_);
    }
    if (!done) throw py::error_already_set();
    if (packer.met_user_code) packer.before_user_code();  // the memo keeps what reducers have made
    checked(PyObject_CallNoArgs(clear_memo_.ptr()));
  }

 private:
  template <auto kMethod>
  static PyObject* hook(PyObject* capsule, PyObject* argument) {
    auto& self = *static_cast<Pickler*>(PyCapsule_GetPointer(capsule, nullptr));
    try {
      return (self.packer_->*kMethod)(argument).release().ptr();
    } catch (py::error_already_set& error) {
      error.restore();
    } catch (const std::exception&) {
      self.failure_ = std::current_exception();
      PyErr_SetNone(PyExc_RuntimeError);
    }
    return nullptr;
  }

  py::object dump_, clear_memo_;
  Packer* packer_ = nullptr;
  std::exception_ptr failure_;
};

// Returns the pickle if it names no view and is shorter than `limit`, and otherwise the packer.
py::object encode(py::handle item, py::handle destination, const Rules& rules, uint64_t limit) {
  // A memo never shrinks, and clearing it takes as long as it is large.
  constexpr uint64_t kLongestToReuse = 16 << 10;
  static Pickler* idle = nullptr;
  std::unique_ptr<Pickler> pickler(std::exchange(idle, nullptr));
  if (!pickler) pickler = std::make_unique<Pickler>(rules);
  const auto packer = std::make_shared<Packer>(destination, rules);
  pickler->dump(item, *packer);
  if (idle == nullptr && packer->pickled_bytes <= kLongestToReuse) idle = pickler.release();
  if (py::object whole = packer->whole_pickle(limit); !whole.is_none()) return whole;
  return py::cast(packer);
}

}  // namespace

py::object Packer::reduce(py::handle object) {
  static const Name reduce_by_user("reduce_by_user");
  static const Name reduce_ex("__reduce_ex__");
  static const Name nbytes("nbytes");
  auto declined = py::reinterpret_borrow<py::object>(Py_NotImplemented);
  if (PyType_CheckExact(object.ptr()) || PyFunction_Check(object.ptr())) return declined;
  // A weak reference may have a callback, which is a finalizer.
  if (rules_.for_batch && !met_user_code && !PyType_Check(object.ptr()) && is_watched(object))
    before_user_code();
  const py::handle type = py::type::handle_of(object);
  if (type.is(tensor_type_) && add_tensor(object))
    return py::make_tuple(rules_.same, py::make_tuple(rules_.token));

  const py::object way = checked(PyObject_CallOneArg(rules_.way_of.ptr(), type.ptr()));
  const py::handle plug_in = PyTuple_GetItem(way.ptr(), 0);
  const bool is_users = rules_.for_batch && is_true(PyTuple_GetItem(way.ptr(), 1));
  const py::handle small_protocol = PyTuple_GetItem(way.ptr(), 2);
  const py::handle registered = PyDict_GetItem(rules_.registered.ptr(), type.ptr());
  const bool has_reducer =
      registered || PyDict_GetItem(rules_.copyreg.ptr(), type.ptr()) != nullptr;
  if (is_users) before_user_code();
  if (!small_protocol.is_none() && !has_reducer &&
      std::cmp_less(as_int(nbytes.of(object)), rules_.least_value))
    return reduce_ex.call(object, small_protocol);
  if (!plug_in.is_none()) {
    if (py::object reduced = plug_in(self(), object); !reduced.is(declined)) return reduced;
  }
  if (rules_.for_batch && (is_users || has_reducer))
    return reduce_by_user.call(destination, self(), object);
  return registered ? registered(object) : declined;
}

void Packer::before_user_code() {
  met_user_code = true;
  if (!unsettled_.empty()) destination.attr("settle")(self());
}

py::object Packer::is_in_band(py::handle buffer) {
  if (buffer.is(rules_.token)) return py::bool_(false);
  const py::object bytes = buffer.attr("raw")();
  return py::bool_(py::len(bytes) < rules_.least_value ||
                   !is_true(destination.attr("takes")(self(), bytes)));
}

void bind_pickler(py::module_& module) {
  py::class_<Rules>(module, "Rules")
      .def(py::init<py::object, py::object, py::dict, py::dict, py::object, py::object, uint64_t,
                    bool>())
      .def_readonly("least_value", &Rules::least_value)
      .def_readonly("for_batch", &Rules::for_batch);
  module.def("encode", &encode);
}

}  // namespace shmpool

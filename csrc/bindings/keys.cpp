// The hash table behind SharedDict, as Python sees it.
// Locking: the GIL.
#include "interpreter/keys.h"

#include "bindings/bindings.h"

namespace shmpool {

void bind_keys(py::module_& module) {
  py::class_<KeyTableBuilder>(module, "KeyTableBuilder")
      .def(py::init<>())
      .def("add", &KeyTableBuilder::add)
      .def("__len__", &KeyTableBuilder::size)
      .def("finish", &KeyTableBuilder::finish);
  static PyMethodDef find{
      .ml_name = "find_key",
      .ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(find_key)),
      .ml_flags = METH_FASTCALL,
      .ml_doc = nullptr};
  module.add_object("find_key", checked(PyCFunction_New(&find, nullptr)));
}

}  // namespace shmpool

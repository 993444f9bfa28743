#include "codec/survey.h"

#include <algorithm>
#include <unordered_set>

#include "codec/types.h"

namespace shmpool {
namespace {

bool refers_to_nothing(PyObject* object) {
  return PyLong_CheckExact(object) || PyFloat_CheckExact(object) || PyUnicode_CheckExact(object) ||
         PyBytes_CheckExact(object) || object == Py_None || PyBool_Check(object) ||
         PyComplex_CheckExact(object);
}

// Classes and functions are pickled by name.
bool is_global(PyObject* object) {
  if (PyCFunction_Check(object)) {
    PyObject* owner = PyCFunction_GetSelf(object);
    return owner == nullptr || PyModule_Check(owner);
  }
  return PyType_CheckExact(object) || PyFunction_Check(object);
}

bool is_built_in_container(PyObject* object) {
  return PyTuple_CheckExact(object) || PyList_CheckExact(object) || PyDict_CheckExact(object);
}

class Survey {
 public:
  py::object tensors_of(py::handle item) {
    visit(item.ptr(), &pending_);
    while (!pending_.empty()) {
      const py::object object = std::move(pending_.back());
      pending_.pop_back();
      if (!look_at(object)) return py::none();
    }
    return tensors_;
  }

 private:
  // It only collects, since Python code that ran here could change the container under its walk.
  static int visit(PyObject* object, void* pending) {
    if (!refers_to_nothing(object) && !is_global(object))
      static_cast<std::vector<py::object>*>(pending)->emplace_back(
          py::reinterpret_borrow<py::object>(object));
    return 0;
  }

  bool look_at(const py::object& object) {
    Types& types = *Types::known;
    PyTypeObject* type = Py_TYPE(object.ptr());
    if (!is_built_in_container(object.ptr())) {
      if (std::ranges::any_of(types.tensor_types,
                              [&](auto kind) { return kind.is(as_object(type)); })) {
        tensors_.append(object);
        return true;
      }
      if (types.reducer_of(type) || types.has_programs_hooks.of(type)) return false;
      if (!types.is_transparent.of(type)) return true;
    }
    // An object that has no reference but its container's and this one cannot be met again.
    const bool is_new = object.ref_count() <= 2 || seen_.insert(object.ptr()).second;
    if (is_new && PyObject_IS_GC(object.ptr()) != 0)
      type->tp_traverse(object.ptr(), visit, &pending_);
    return true;
  }

  std::vector<py::object> pending_;
  std::unordered_set<PyObject*> seen_;
  py::list tensors_;
};

}  // namespace

py::object tensors_if_plain(py::handle item) { return Survey().tensors_of(item); }

}  // namespace shmpool

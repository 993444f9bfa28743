// Finding the long lists of plain values in a dataset, as it is pickled. Pickle asks about every
// object, so a Python function would cost more than the lists save.
// Locking: every call keeps the GIL.
#include "bindings/python.h"

namespace {

constexpr Py_ssize_t kLeastPlainItems = 4096;
constexpr Py_ssize_t kMostFields = 32;

// Counts the objects that something else refers to as well. Each of an object's references adds its
// share, so a label that many items have counts at most once.
class PlainValues {
 public:
  bool add_item(PyObject* item) {
    if (!PyTuple_CheckExact(item)) return add_field(item);
    if (PyTuple_GET_SIZE(item) > kMostFields) return false;
    note_sharing(item, 1);
    for (Py_ssize_t field = 0; field < PyTuple_GET_SIZE(item); ++field) {
      if (!add_field(PyTuple_GET_ITEM(item, field))) return false;
    }
    return true;
  }

  [[nodiscard]] double shared() const { return shared_; }

 private:
  bool add_field(PyObject* field) {
    if (PyUnicode_CheckExact(field)) {
      note_sharing(field, 1 + (PyUnicode_GET_LENGTH(field) / 64));
      return true;
    }
    return PyLong_CheckExact(field) || PyFloat_CheckExact(field) || PyBool_Check(field) ||
           field == Py_None;
  }

  void note_sharing(PyObject* value, Py_ssize_t weight) {
    const Py_ssize_t references = Py_REFCNT(value);
    if (references > 1) shared_ += static_cast<double>(weight) / static_cast<double>(references);
  }

  double shared_ = 0;
};

// Whether its items are immutable, and hardly any is also in another part of the dataset.
bool is_plain_list(const py::list& list) {
  PlainValues values;
  for (const py::handle item : list) {
    if (!values.add_item(item.ptr())) return false;
  }
  return values.shared() < static_cast<double>(list.size()) / 16;
}

PyObject* call_if_long_list(PyObject* function, PyObject* value) {
  if (!PyList_CheckExact(value) || PyList_GET_SIZE(value) < kLeastPlainItems) Py_RETURN_NONE;
  return PyObject_CallOneArg(function, value);
}

py::object for_long_lists(const py::function& function) {
  static PyMethodDef method{.ml_name = "for_long_lists",
                            .ml_meth = call_if_long_list,
                            .ml_flags = METH_O,
                            .ml_doc = nullptr};
  PyObject* made = PyCFunction_New(&method, function.ptr());
  if (made == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(made);
}

}  // namespace

void shmpool::bind_plain_lists(py::module_& module) {
  module.def("is_plain_list", &is_plain_list);
  module.def("for_long_lists", &for_long_lists);
}

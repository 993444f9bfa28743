#include "codec/types.h"

namespace shmpool {
namespace {

py::object entry_of(const py::dict& table, PyTypeObject* type) {
  return py::reinterpret_borrow<py::object>(PyDict_GetItem(table.ptr(), as_object(type).ptr()));
}

}  // namespace

// CPython gives each state of each class a version of its own, or 0 if it has given none yet.
bool Types::has_programs_hooks(PyTypeObject* type) {
  constexpr size_t kMostKept = 4096;
  if (const auto found = hooks_by_version.find(type->tp_version_tag);
      found != hooks_by_version.end())
    return found->second;
  static_cast<void>(py::hasattr(as_object(type), "__reduce_ex__"));  // a look-up gives it one
  const unsigned version = type->tp_version_tag;
  const bool answer = is_true(look_for_hooks(as_object(type)));
  if (hooks_by_version.size() >= kMostKept) hooks_by_version.clear();
  if (version != 0) hooks_by_version[version] = answer;
  return answer;
}

py::object Types::reducer_of(PyTypeObject* type) const {
  if (py::object found = entry_of(registered, type)) return found;
  return entry_of(copyreg, type);
}

py::object Types::plug_in_of(PyTypeObject* type) const {
  for (const auto [base, plug_in] : plug_ins) {
    if (PyType_IsSubtype(type, reinterpret_cast<PyTypeObject*>(base.ptr())) != 0)
      return py::reinterpret_borrow<py::object>(plug_in);
  }
  return {};
}

PyTypeObject* native_base(PyTypeObject* type, std::string_view name) {
  while (type != nullptr && type->tp_name != name) type = type->tp_base;
  return type;
}

}  // namespace shmpool

// What the codec knows about Python's types. Asking runs no Python code, except for the first
// question about a class, so no other thread can change an item in the middle of its pickling.
// Locking: the GIL.
#pragma once

#include <unordered_map>

#include "interpreter/storages.h"

namespace shmpool {

struct Types {
  // Never destroyed, because messages are sent until the interpreter ends.
  static inline Types* known = nullptr;

  // The function that multiprocessing or copyreg has for this very type, or null.
  [[nodiscard]] py::object reducer_of(PyTypeObject* type) const;
  // The plug-in that is registered for this type or a base of it, or null.
  [[nodiscard]] py::object plug_in_of(PyTypeObject* type) const;
  // An answer is kept until that class or one of its bases is changed.
  bool has_programs_hooks(PyTypeObject* type);

  py::dict registered, copyreg, plug_ins;  // each maps a type to a function
  py::object look_for_hooks;
  py::object token, same;   // what stands for a view in a pickle, and a function to wrap it in
  py::object make_pickler;  // from the hooks write, reducer_override and buffer_callback
  py::int_ default_protocol = py::module_::import("pickle").attr("DEFAULT_PROTOCOL");
  py::object count_weak_references = py::module_::import("weakref").attr("getweakrefcount");
  py::object block_type = py::type::of<BlockObject>();
  std::unordered_map<unsigned, bool> hooks_by_version{};  // NOLINT(*-redundant-member-init)
};

// The base of `type` that an extension defines under this name, or null. So the codec knows NumPy's
// and Arrow's types without importing either.
PyTypeObject* native_base(PyTypeObject* type, std::string_view name);

inline PyTypeObject* array_base(PyTypeObject* type) { return native_base(type, "numpy.ndarray"); }

inline py::handle as_object(PyTypeObject* type) { return reinterpret_cast<PyObject*>(type); }

}  // namespace shmpool

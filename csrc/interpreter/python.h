// What all code that calls Python shares: letting other threads run, and structs as bytes.
// Locking: the GIL, which guards all state in this folder and those above it.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <cstring>
#include <exception>
#include <functional>
#include <string_view>
#include <thread>

#include "os/errors.h"
#include "pool/housekeeping.h"
#include "pool/pool.h"

namespace py = pybind11;

namespace shmpool {

inline py::object checked(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// A method of `self` with one argument, whose call has none of pybind11's cost.
template <PyCFunction kFunction>
py::object bare_method(const py::capsule& self) {
  static PyMethodDef method{
      .ml_name = "shmpool", .ml_meth = kFunction, .ml_flags = METH_O, .ml_doc = nullptr};
  return checked(PyCFunction_New(&method, self.ptr()));
}

// The name of an attribute or a method, interned once.
class Name {
 public:
  explicit Name(const char* text) : text_(PyUnicode_InternFromString(text)) {}

  [[nodiscard]] py::object of(py::handle object) const {
    return checked(PyObject_GetAttr(object.ptr(), text_));
  }
  template <typename... Handles>
  py::object call(py::handle object, const Handles&... more) const {
    const std::array arguments{object.ptr(), more.ptr()...};
    return checked(PyObject_VectorcallMethod(text_, arguments.data(), arguments.size(), nullptr));
  }

 private:
  PyObject* text_;
};

inline int64_t as_int(py::handle number) {
  const int64_t value = PyLong_AsLongLong(number.ptr());
  if (value == -1 && PyErr_Occurred() != nullptr) throw py::error_already_set();
  return value;
}

inline bool is_true(py::handle flag) { return flag.ptr() == Py_True; }

// Before Python 3.14, a daemon thread that retakes the GIL during exit is unwound from inside that
// call, through frames that need the GIL. Such a thread waits here for the process to end instead.
inline void without_gil(const std::function<void()>& action) {
  PyThreadState* const thread = PyEval_SaveThread();
  std::exception_ptr failure;
  try {
    action();
  } catch (...) {
    failure = std::current_exception();
  }
  try {
    PyEval_RestoreThread(thread);
  } catch (...) {
    while (true) std::this_thread::sleep_for(std::chrono::hours(1));
  }
  if (failure) std::rethrow_exception(failure);
}

// The Runner for a pool's growth.
inline void while_growing(const std::function<void()>& action) {
  without_gil(action);
  housekeeping::start_if_grown();
}

// Getting the GIL back can take milliseconds, so a short copy keeps it.
inline void while_copying(uint64_t size, const std::function<void()>& action) {
  (size < (1 << 20) ? run_here : without_gil)(action);
}

template <typename T>
py::bytes to_bytes(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// Reads a T from the start of `bytes`.
template <typename T>
T from_bytes(std::string_view bytes) {
  if (bytes.size() < sizeof(T)) throw StaleHandle();
  T value{};
  bytes.copy(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

// Whether a message for this channel can be left in the pool. The pipe may live on without a
// reader of its channel, through a descriptor that was duplicated.
inline bool has_reader(Pool& pool, const Owner& channel) try {
  return pool.has_reader(channel);
} catch (const Shortage&) {
  return false;
} catch (const std::system_error&) {
  return false;
}

// Where a process that has not attached a pool can fetch it.
struct PoolAddress {
  uint64_t pool_id;
  int32_t pid, fd;

  static PoolAddress of(const Pool& pool) {
    return {.pool_id = pool.id(), .pid = os::process_id(), .fd = pool.file().number()};
  }
};

// A handle as it travels.
struct AddressedHandle {
  PoolAddress address;
  Handle handle;
};

}  // namespace shmpool

// Python sees an owner as opaque bytes.
template <>
struct py::detail::type_caster<shmpool::Owner> {
  PYBIND11_TYPE_CASTER(shmpool::Owner, const_name("bytes"));

  bool load(handle bytes, bool /*convert*/) {
    value = shmpool::from_bytes<shmpool::Owner>(bytes.cast<std::string_view>());
    return true;
  }
  static handle cast(const shmpool::Owner& owner, return_value_policy /*how*/, handle /*parent*/) {
    return shmpool::to_bytes(owner).release();
  }
};

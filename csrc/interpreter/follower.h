// An iterator that shows in a member's entry how far it has got. It is written against the C API,
// since a step through pybind11 would cost as much as reading a small sample.
// Locking: the GIL.
#pragma once

#include "interpreter/python.h"

namespace shmpool {

// `member` is the Python object of a Member.
py::object follow(py::object member, py::iterator source);

}  // namespace shmpool

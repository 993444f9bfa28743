// An iterator over a list that shows in a member's entry how far it has got, and times each step.
// It is written against the C API, since a step through pybind11 would cost as much as reading a
// small sample. Locking: the GIL.
#pragma once

#include "interpreter/python.h"

namespace shmpool {

// `member` and `timer` are the Python objects of a Member and a SampleTimer.
py::object follow(py::object member, py::object timer, py::list source);

}  // namespace shmpool

// An iterator over a list that shows in a member's entry how far it has got, and times each step.
// A step through pybind11 or Python would cost as much as reading a small sample.
// Locking: the GIL.
#pragma once

#include "interpreter/python.h"

namespace shmpool {

// `member` and `timer` are the Python objects of a Member and a SampleTimer.
py::object follow(py::object member, py::object timer, const py::list& source);

}  // namespace shmpool

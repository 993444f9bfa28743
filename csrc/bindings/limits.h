// Memory limits, and the files that are reserved under them, as Python sees them.
// Locking: every call keeps the GIL.
#pragma once

#include <pybind11/pybind11.h>

void bind_limits(pybind11::module_& module);

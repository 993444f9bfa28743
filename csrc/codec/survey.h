// Whether a whole item is plain, found by following its references. Nothing is pickled or copied,
// and none of the program's code runs.
// Locking: the GIL.
#pragma once

#include "interpreter/python.h"

namespace shmpool {

// The item's tensors if all the rest of it is plain, and otherwise None.
py::object tensors_if_plain(py::handle item);

}  // namespace shmpool

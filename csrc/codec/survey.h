// A quick look at an item, which follows its references, pickles nothing and runs none of the
// program's code. It does not see into a library's objects, such as a frame, so an item that passes
// may still hold something that is not plain. encode() stops before that, if it is told to.
// Locking: the GIL.
#pragma once

#include "interpreter/python.h"

namespace shmpool {

// The item's tensors if all that can be seen of it is plain, and otherwise None.
py::object tensors_if_plain(py::handle item);

}  // namespace shmpool

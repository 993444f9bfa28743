// Pickling an item into a packer. Most messages are short and have no view, and those must cost no
// more than on stock. So picklers are reused, and their hooks are bare C functions.
// Locking: the GIL.
#pragma once

#include "codec/packer.h"

namespace shmpool {

// Returns the pickle if it names no view and is shorter than `limit`, and otherwise the packer.
py::object encode(py::handle item, py::handle destination, const Rules& rules, uint64_t limit,
                  py::handle wait_for_room);

}  // namespace shmpool

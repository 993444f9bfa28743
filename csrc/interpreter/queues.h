// Steps of a queue's put. Each is one call, because a Ctrl-C between two Python statements would
// leave a slot or a lock taken.
// Locking: the GIL.
#pragma once

#include "interpreter/python.h"

namespace shmpool {

// What a queue's put and its feeder do together, if none of it has to wait. `tasks` may be None.
bool put_at_once(const py::object& slots, const py::object& lock, const py::object& tasks, int fd,
                 std::string_view packet);
// Waits until a queue has a free slot, and leaves it free.
bool wait_for_slot(const py::object& slots, const py::object& block, const py::object& timeout);

}  // namespace shmpool

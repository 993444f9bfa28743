// Steps of a queue's put. Each is one call, because a Ctrl-C between two Python statements would
// leave a semaphore or a lock taken.
// Locking: the GIL.
#pragma once

#include "interpreter/python.h"

namespace shmpool {

// What a queue's put and its feeder do together, if none of it has to wait. `tasks` may be None.
bool put_at_once(const py::object& capacity, const py::object& lock, const py::object& tasks,
                 int fd, std::string_view packet);
// Waits until a queue is not full, and takes nothing from its `capacity`.
bool wait_until_not_full(const py::object& capacity, const py::object& block,
                         const py::object& timeout);

}  // namespace shmpool

// Where the watch over a job meets the interpreter. Each function's file gives its reasons.
#pragma once

#include "interpreter/python.h"

namespace shmpool {

// In follower.cpp. `member` and `timer` are the Python objects of a Member and a SampleTimer.
py::object follow(py::object member, py::object timer, const py::list& source);

// In forks.cpp.
void pause_housekeeping_at_forks();

// In stacks.cpp. From now on, the stacks of all threads are written to that part of the file.
void answer_stack_requests(Pool& pool, Member& member, int fd, uint64_t offset, uint64_t size);
void ignore_stack_requests();
// For the housekeeping thread of a worker. It neither needs the GIL nor waits for it.
void answer_stack_request();

}  // namespace shmpool

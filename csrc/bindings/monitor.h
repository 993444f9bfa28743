// The parts of the bindings that watch a job.
// Locking: the GIL, except where a function says otherwise.
#pragma once

#include "bindings/python.h"

namespace shmpool {

void bind_forks(const py::module_& module);
void bind_stacks(py::module_& module);
// For the housekeeping thread of a worker. It neither needs the GIL nor waits for it.
void answer_stack_request();

}  // namespace shmpool

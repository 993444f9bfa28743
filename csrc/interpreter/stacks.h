// A worker's answer to a request for its Python stack. A signal would interrupt the dataset's
// system calls, and its handler would read other threads' frames while they change. So a thread is
// started for the purpose, and takes the GIL as any other does.
// Locking: the GIL. The thread runs no bytecode and no collection, so it keeps the GIL throughout,
// and no finalizer of the program's runs on it.
#pragma once

#include "interpreter/python.h"

namespace shmpool {

// From now on, the calling thread's stack and the others' are written to that part of the file.
void answer_stack_requests(Pool& pool, Member& member, int fd, uint64_t offset, uint64_t size);
void ignore_stack_requests();
// For the housekeeping thread of a worker. It neither needs the GIL nor waits for it.
void answer_stack_request();

}  // namespace shmpool

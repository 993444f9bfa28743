// The system calls of the threads that shmpool runs beside the program's.
// Locking: none.
#pragma once

#include <cstdint>
#include <string_view>

#include "os/os.h"

namespace shmpool::os {

int thread_id();
// Whether the kernel still counts a thread of this process, as it does for a moment after its end.
bool thread_exists(int id);
// Nanoseconds of CPU that the calling thread has used.
uint64_t thread_time();
// Returns false if the descriptor was closed, or if not all of the bytes were written.
bool write_at(const File& file, uint64_t offset, std::string_view bytes);

}  // namespace shmpool::os

// The clocks, and the system calls of the threads that shmpool runs beside the program's.
// Locking: none.
#pragma once

#include <chrono>
#include <cstdint>
#include <string_view>

#include "os/os.h"

namespace shmpool::os {

std::chrono::nanoseconds process_cpu_time();
std::chrono::nanoseconds thread_cpu_time();
// Nanoseconds on a clock that advances only at the kernel's tick, and is far cheaper than now().
uint64_t coarse_now();
uint64_t coarse_tick();
int thread_id();
// Whether the kernel still counts a thread of this process, as it does for a moment after its end.
bool thread_exists(int id);
// Returns false if the descriptor was closed, or if not all of the bytes were written.
bool write_at(const File& file, uint64_t offset, std::string_view bytes);

}  // namespace shmpool::os

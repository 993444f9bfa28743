// Lets a worker's next batch reuse the private buffer of its last one.
//
// Past 32 MiB glibc maps every allocation afresh, and the page faults then cost a custom collate
// more than its copying. Below that, or with mallopt, buffers come from the heap, which aligned
// allocations fragment to several times the batch. So this stands between one library and
// malloc, and holds back the single buffer it was told of. That buffer remains an ordinary
// allocation, which anyone may free.
// Locking: none; the buffer changes hands by atomic exchange.
#pragma once

#include <string>

namespace shmpool::spare {

// Redirects the library's calls of posix_memalign and free. False if it makes no such calls.
bool intercept(const std::string& library);
// When the library frees `buffer`, keep it for its next allocation of about that size.
void keep(void* buffer);
// Frees a buffer that was kept and has not been reused.
void drop();

}  // namespace shmpool::spare

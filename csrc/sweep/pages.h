// The two ways in which a worker trades its own pages for those of the shared copy. Neither changes
// a byte: a page goes only if it has just been compared. Pagemap merely says where to look.
// Locking: the Standstill that each takes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "os/pagemap.h"
#include "sweep/shared_copy.h"
#include "sweep/standstill.h"

namespace shmpool::sweep {

// Maps a written region's place in the file over that region, and keeps the pages that differ. It
// does so only if that saves some of the `copied` pages that the worker has, and returns how many.
uint64_t adopt(const Standstill& still, const SharedCopy& copy, size_t index, uint64_t copied);

// In an adopted region, frees the worker's pages that equal the file's, and returns how many.
uint64_t drop_unchanged(const Standstill& still, const SharedCopy& copy, size_t index,
                        std::span<const os::PageState> states);

// The CPU time, in nanoseconds, that it takes to copy a page of a written region again.
uint64_t measure_page_fault(const SharedCopy& copy, size_t index);

}  // namespace shmpool::sweep

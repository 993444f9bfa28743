// While a worker's collate_fn runs, its large allocations are blocks of the batch pool, so that
// its output needs no copy. They act as private memory until they are sent.
// Locking: a mutex of its own, taken before holds_mutex() and held across a fork.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "pool/pool.h"

namespace shmpool::collate_blocks {

// Lends to the calling thread from now on, for as long as `spare` bytes of the pool stay free.
void begin(std::shared_ptr<Pool> pool, uint64_t spare);
void end();
// The block that was lent at this address, unless it has been freed.
std::optional<Block> find(const void* data);

}  // namespace shmpool::collate_blocks

// Blocks of the batch pool that a worker is lent, so that what it builds in them needs no copy.
// While its collate_fn runs, its large allocations are such loans. A loan may be sent as it is only
// once it has ended, since nothing in the worker can then refer to it.
// Locking: a mutex of its own, taken before holds_mutex() and held across a fork.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "pool/pool.h"

namespace shmpool::collate_blocks {

struct Loan {
  Block block;
  bool is_private;  // it stands for the allocator's memory, so no write to it crosses a fork

  // Whether the block can be sent uncopied. After a true answer it is no longer private.
  [[nodiscard]] bool redeem() const;
};

// Lends to the calling thread's allocators from now on, while `spare` bytes of the pool stay free.
void begin(std::shared_ptr<Pool> pool, uint64_t spare);
void end();
// For those allocators. The memory starts on a page, and is not zeroed. Null if it is declined.
void* lend_to_collate(uint64_t size) noexcept;
// For a caller that asks for shared memory. Nothing, unless `spare` bytes of the pool stay free.
std::optional<Block> lend(Pool& pool, uint64_t size, uint64_t spare, Runner slow);
// Ends the loan at this address, if there is one.
bool take_back(const void* data);
// The loan at this address, unless it has ended.
std::optional<Loan> find(const void* data);

}  // namespace shmpool::collate_blocks

#include "pool/block.h"

#include "pool/pool.h"

namespace shmpool {

Block::Block(std::shared_ptr<Pool> pool, BlockId id, Range range)
    : pool_(std::move(pool)), range_(range), id_(id) {
  const std::scoped_lock lock(holds_mutex());
  pool_->holds_.add(id_);
}

Block::Block(const Block& other) : Block(other.pool_, other.id_, other.range_) {
  data_ = other.data_;
}

// The ledger's bit is cleared under the mutex, and whoever gains the hold again counts it before
// setting the bit. So a late release never undoes a new hold.
Block::~Block() {
  if (!pool_) return;
  const std::scoped_lock lock(holds_mutex());
  if (!pool_->holds_.remove(id_, range_) || !pool_->has_slot()) return;
  pool_->backing_.note_use(range_);
  pool_->ledger_.release(pool_->slot_.owner.id, id_);
}

void Block::make_private() const {
  const std::scoped_lock lock(holds_mutex());
  pool_->holds_.make_private(id_, range_);
}

bool Block::make_shared() const {
  const std::scoped_lock lock(holds_mutex());
  return pool_->holds_.make_shared(id_);
}

}  // namespace shmpool

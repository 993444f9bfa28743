#include "worker_memory/collate_blocks.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>

namespace shmpool::collate_blocks {
namespace {

// A collate that has kept more than this from earlier batches is lent no more.
constexpr uint64_t kMostKept = 16 << 20;

thread_local bool collating = false;

struct Loans {
  void add(Loan loan) {
    const auto bytes = loan.block.bytes();
    const std::scoped_lock lock(mutex);
    private_bytes += loan.is_private ? bytes.size() : 0;
    open.emplace(bytes.data(), std::move(loan));
  }

  std::mutex mutex;
  std::map<const void*, Loan> open;
  uint64_t private_bytes = 0;
  // Used by the collating thread alone.
  std::shared_ptr<Pool> pool;
  uint64_t spare = 0;
};

// Null in a process that was never lent anything. Never destroyed: blocks are freed during exit.
std::atomic<Loans*> the_loans;

// Calls must not overlap.
Loans& loans() {
  if (the_loans == nullptr) {
    the_loans = new Loans;
    os::on_fork([] { the_loans.load()->mutex.lock(); }, [] { the_loans.load()->mutex.unlock(); },
                [] {
                  the_loans.load()->mutex.unlock();
                  collating = false;
                });
  }
  return *the_loans;
}

}  // namespace

bool Loan::redeem() const {
  return !find(block.bytes().data()) && (!is_private || block.make_shared());
}

void begin(std::shared_ptr<Pool> pool, uint64_t spare) {
  Loans& all = loans();
  all.pool = std::move(pool);
  all.spare = spare;
  const std::scoped_lock lock(all.mutex);
  collating = all.private_bytes <= kMostKept;
}

void end() { collating = false; }

void* lend_to_collate(uint64_t size) noexcept try {
  if (!collating) return nullptr;
  Loans& all = loans();
  const std::optional<Block> block = all.pool->allocate_ahead(size, std::max(all.spare, 2 * size));
  if (!block) return nullptr;
  block->make_private();
  all.add({.block = *block, .is_private = true});
  return block->bytes().data();
} catch (const std::exception&) {
  return nullptr;  // the send meets the same trouble, and can report it
}

std::optional<Block> lend(Pool& pool, uint64_t size, uint64_t spare, Runner slow) {
  std::optional<Block> block = pool.allocate_ahead(size, spare, slow);
  if (block) loans().add({.block = *block, .is_private = false});
  return block;
}

bool take_back(const void* data) {
  Loans* all = the_loans;
  if (all == nullptr) return false;
  std::unique_lock lock(all->mutex);
  const auto node = all->open.extract(data);
  if (node && node.mapped().is_private) all->private_bytes -= node.mapped().block.bytes().size();
  lock.unlock();
  return !node.empty();
}

std::optional<Loan> find(const void* data) {
  Loans* all = the_loans;
  if (all == nullptr) return {};
  const std::scoped_lock lock(all->mutex);
  const auto found = all->open.find(data);
  if (found == all->open.end()) return {};
  return found->second;
}

}  // namespace shmpool::collate_blocks

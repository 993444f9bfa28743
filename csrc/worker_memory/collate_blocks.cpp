#include "worker_memory/collate_blocks.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "worker_memory/allocator.h"

namespace shmpool::collate_blocks {
namespace {

// A collate that has kept more than this from earlier batches is lent no more.
constexpr uint64_t kMostKept = 16 << 20;

thread_local bool collating = false;

struct Loans final : worker_memory::Lender {
  void* lend(size_t size) noexcept override try {
    if (!collating) return nullptr;
    std::optional<Block> block = pool->allocate_ahead(size, std::max(spare, 2 * size));
    if (!block) return nullptr;
    block->make_private();
    void* data = block->bytes().data();
    const std::scoped_lock lock(mutex);
    blocks.emplace(data, std::move(*block));
    lent_bytes += size;
    return data;
  } catch (const std::exception&) {
    return nullptr;  // the send meets the same trouble, and can report it
  }

  size_t size_of(const void* data) noexcept override {
    const std::scoped_lock lock(mutex);
    const auto found = blocks.find(data);
    return found == blocks.end() ? 0 : found->second.bytes().size();
  }

  bool take_back(void* data) noexcept override {
    std::unique_lock lock(mutex);
    const auto node = blocks.extract(data);
    if (node) lent_bytes -= node.mapped().bytes().size();
    lock.unlock();
    return !node.empty();
  }

  std::mutex mutex;
  std::map<const void*, Block> blocks;
  uint64_t lent_bytes = 0;
  // Used by the collating thread alone.
  std::shared_ptr<Pool> pool;
  uint64_t spare = 0;
};

Loans* loans = nullptr;

void open_loans() {
  loans = new Loans;
  os::on_fork([] { loans->mutex.lock(); }, [] { loans->mutex.unlock(); },
              [] {
                loans->mutex.unlock();
                collating = false;
              });
  worker_memory::set_lender(loans);
}

}  // namespace

void begin(std::shared_ptr<Pool> pool, uint64_t spare) {
  if (loans == nullptr) open_loans();
  loans->pool = std::move(pool);
  loans->spare = spare;
  const std::scoped_lock lock(loans->mutex);
  collating = loans->lent_bytes <= kMostKept;
}

void end() { collating = false; }

std::optional<Block> find(const void* data) {
  if (loans == nullptr) return {};
  const std::scoped_lock lock(loans->mutex);
  const auto found = loans->blocks.find(data);
  if (found == loans->blocks.end()) return {};
  return found->second;
}

}  // namespace shmpool::collate_blocks

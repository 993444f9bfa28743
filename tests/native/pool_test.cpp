// The pool within one process. A second member stands in for the receiver.
#include <sys/resource.h>
#include <sys/stat.h>

#include <list>

#include "support.h"

namespace {

uint64_t bytes_in_memory(const Pool& pool) {
  struct stat status{};
  CHECK(fstat(pool.fd(), &status) == 0);
  return status.st_blocks * 512;
}

// The model: blocks that are held, and handles with the seed of the block that each carries.
struct Exercise {
  static constexpr uint64_t kMaxSize = (24 * kMiB) + 1000;
  struct Unread {
    Handle handle;
    uint64_t seed, size;
  };

  explicit Exercise(uint64_t seed) : random(seed) {}

  std::mt19937_64 random;
  std::shared_ptr<Pool> sender = new_pool(3 * kMiB, kMaxSize);
  std::shared_ptr<Pool> receiver = Pool::attach(Headroom(), sender->fd());
  std::list<Filled> held;
  std::list<Unread> unread;
  std::vector<Handle> spent;

  template <typename T>
  auto any_of(std::list<T>& list) {
    return std::next(list.begin(), static_cast<int64_t>(random() % list.size()));
  }

  void act() {
    const uint64_t choice = random() % 20;
    if (choice < 7) {
      const std::string refusal = thrown<Shortage>(
          [&] { held.push_back(Filled::allocate(*sender, random_size(random, 23), random())); });
      CHECK(refusal.empty() || refusal == "max_size");
    } else if (choice < 13 && !held.empty()) {
      const auto dropped = any_of(held);
      CHECK(dropped->intact());
      held.erase(dropped);
    } else if (choice < 16 && !held.empty() && sender->can_send(held.back().block)) {
      Filled& last = held.back();
      unread.push_back({.handle = send(*sender, last.block),
                        .seed = last.seed,
                        .size = last.block.bytes().size()});
    } else if (choice < 18 && !unread.empty()) {
      const auto next = any_of(unread);
      held.emplace_back(std::move(receiver->receive(next->handle).at(0)), next->seed);
      CHECK(held.back().intact());
      spent.push_back(next->handle);
      unread.erase(next);
    } else if (choice == 18 && !spent.empty()) {
      CHECK(
          !thrown<StaleHandle>([&] { receiver->receive(spent[random() % spent.size()]); }).empty());
    } else {
      receiver->trim();
    }
  }

  void compare() const {
    std::map<uint64_t, uint64_t> live;  // size by seed
    for (const Filled& filled : held) live[filled.seed] = filled.block.bytes().size();
    for (const Unread& message : unread) live[message.seed] = message.size;
    uint64_t used = 0;
    for (const auto& [seed, size] : live) used += size;
    const Stats stats = sender->stats();
    CHECK(stats.live_blocks == live.size() && stats.used_bytes == used);
    CHECK(stats.reserved_bytes >= 3 * kMiB && stats.reserved_bytes <= kMaxSize);
    CHECK(bytes_in_memory(*sender) >= stats.reserved_bytes);
    CHECK(bytes_in_memory(*sender) <= stats.reserved_bytes + (2 * kMiB));
    sender->check_invariants();
  }
};

}  // namespace

TEST(pool_counts_and_contents_follow_the_model) {
  for (uint64_t seed = 0; seed < 5; ++seed) {
    Exercise exercise(seed);
    for (int step = 0; step < 2000; ++step) {
      exercise.act();
      exercise.compare();
    }
  }
}

TEST(old_handle_does_not_open_a_later_message_in_the_same_block) {
  const auto sender = new_pool(kMiB);
  const auto receiver = Pool::attach(Headroom(), sender->fd());
  const auto send_new = [&](uint64_t seed) {
    Filled filled = Filled::allocate(*sender, 100, seed);
    return send(*sender, filled.block);
  };
  const Handle old = send_new(1);
  receiver->receive(old);
  const Handle later = send_new(2);
  CHECK(later.parcel.first == old.parcel.first);
  CHECK(!thrown<StaleHandle>([&] { receiver->receive(old); }).empty());
  CHECK(!thrown<StaleHandle>([&] { new_pool(0)->receive(later); }).empty());
  CHECK(Filled(std::move(receiver->receive(later).at(0)), 2).intact());
}

TEST(trim_gives_back_gaps_below_a_block_that_is_kept) {
  const auto pool = new_pool(2 * kMiB);
  std::optional<Block> large = pool->allocate(64 * kMiB);
  const Filled kept = Filled::allocate(*pool, 1000, 1);
  large.reset();
  pool->trim();
  CHECK(pool->stats().reserved_bytes == 2 * kMiB && bytes_in_memory(*pool) < 4 * kMiB);
  CHECK(Filled::allocate(*pool, 32 * kMiB, 2).intact() && kept.intact());
}

TEST(gaps_pay_for_a_larger_block_under_max_size) {
  const auto pool = new_pool(0, 16 * kMiB);
  std::optional<Block> first = pool->allocate(8 * kMiB);
  const Filled kept = Filled::allocate(*pool, 2 * kMiB, 1);
  first.reset();
  const Filled larger = Filled::allocate(*pool, 14 * kMiB, 2);
  CHECK(thrown<Shortage>([&] { pool->allocate(1); }) == "max_size");
  CHECK(larger.intact() && kept.intact() && pool->stats().reserved_bytes == 16 * kMiB);
}

TEST(gaps_between_kept_blocks_are_given_back_as_sizes_rise) {
  const auto pool = new_pool(4 * kMiB);
  std::list<Filled> kept;
  std::list<Block> passing;
  for (uint64_t seed = 0; seed < 4; ++seed) {
    passing.push_back(pool->allocate(16 * kMiB));
    kept.push_back(Filled::allocate(*pool, 64, seed));
  }
  passing.clear();
  for (uint64_t size = 17; size < 20; ++size) {
    kept.push_back(Filled::allocate(*pool, size * kMiB, size));
    const Stats stats = pool->stats();
    CHECK(stats.reserved_bytes <= (4 * kMiB) + (stats.peak_used_bytes / 2 * 3));
  }
  for (const Filled& filled : kept) CHECK(filled.intact());
}

TEST(full_block_table_is_named_and_recovers) {
  const rlimit limit{.rlim_cur = 64 * kMiB, .rlim_max = 64 * kMiB};  // for small tables
  CHECK(setrlimit(RLIMIT_FSIZE, &limit) == 0);
  const auto pool = new_pool(kMiB);
  std::list<Filled> held;
  const auto add = [&] { held.push_back(Filled::allocate(*pool, 8, held.size())); };
  CHECK(thrown<Shortage>([&] {
          while (true) add();
        }) == "blocks");
  CHECK(held.size() > kChunkBlocks && held.size() % kChunkBlocks == 0);
  held.pop_front();
  add();
  for (const Filled& filled : held) CHECK(filled.intact());
}

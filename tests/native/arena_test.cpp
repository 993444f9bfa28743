// A worker's arena against a model, and its policy against the pages that the kernel reports.
#include "worker_memory/arena.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <filesystem>
#include <fstream>
#include <thread>

#include "support.h"
#include "worker_memory/allocator.h"
#include "worker_memory/collate_blocks.h"
#include "worker_memory/numpy_hook.h"

using namespace shmpool::worker_memory;
using namespace std::chrono_literals;

namespace {

constexpr uint64_t kCapacity = 512 * kMiB;

// A made-up host, so that no test depends on how much memory this one has left.
class Host {
 public:
  Host() {
    CHECK(mkdtemp(root_.data()) != nullptr);
    std::filesystem::create_directory(root_ + "/proc");
    leave(60'000 * kMiB);
  }
  ~Host() { std::filesystem::remove_all(root_); }
  void leave(uint64_t available) const {
    std::ofstream(root_ + "/proc/meminfo")
        << "MemTotal: 67108864 kB\nMemAvailable: " << available / 1024 << " kB\n";
  }
  [[nodiscard]] Headroom headroom() const { return Headroom(root_); }

 private:
  std::string root_ = std::filesystem::temp_directory_path() / "arena-XXXXXX";
};

struct Fixture {
  explicit Fixture(uint64_t cache = kCapacity) { arena.open(host.headroom(), cache); }

  std::byte* filled(uint64_t size) {
    void* data = arena.allocate(size, Contents::kAny);
    CHECK(data != nullptr);
    return static_cast<std::byte*>(std::memset(data, 1, size));
  }
  void tend_for(std::chrono::milliseconds time) {
    for (const auto end = now + time; now < end;) arena.release_idle(false, 0, now += 250ms);
  }
  uint64_t kept() { return arena.check_invariants(); }

  Host host;
  Arena arena{kCapacity};
  Arena::Clock::time_point now;
};

// Pages that the arena has unmapped count as absent.
uint64_t resident(void* data, uint64_t size) {
  uint64_t bytes = 0;
  for (uint64_t at = 0; at < size; at += getpagesize()) {
    unsigned char flags = 0;
    if (mincore(static_cast<std::byte*>(data) + at, 1, &flags) == 0 && flags == 1) {
      bytes += getpagesize();
    }
  }
  return bytes;
}

// An allocation with one word on every page. Allocations start on pages, so two that overlap
// share such a word.
struct Marked {
  Marked(void* from, uint64_t size, uint64_t seed, Contents contents)
      : data(static_cast<uint64_t*>(from)), size(size), seed(seed) {
    CHECK(std::bit_cast<uintptr_t>(data) % getpagesize() == 0);
    for (uint64_t at = 0; at < size / 8; at += 512) {
      CHECK(contents == Contents::kAny || data[at] == 0);
      data[at] = seed + at;
    }
  }
  [[nodiscard]] bool intact_at(const void* place) const {
    for (uint64_t at = 0; at < size / 8; at += 512) {
      if (static_cast<const uint64_t*>(place)[at] != seed + at) return false;
    }
    return true;
  }
  [[nodiscard]] bool intact() const { return intact_at(data); }

  uint64_t* data;
  uint64_t size, seed;
};

Contents random_contents(std::mt19937_64& random) {
  return random() % 3 == 0 ? Contents::kZeros : Contents::kAny;
}

void follow_model(uint64_t seed, uint64_t cache) {
  std::mt19937_64 random(seed);
  Fixture f(cache);
  std::vector<Marked> live;
  for (int step = 0; step < 600; ++step) {
    const uint64_t choice = random() % 100;
    if (choice < 48 && live.size() < 30) {
      const uint64_t size = kSmallest + random_size(random, choice == 0 ? 26 : 23);
      const Contents contents = random_contents(random);
      void* data = f.arena.allocate(size, contents);
      CHECK(data != nullptr && f.arena.contains(data));
      CHECK(f.arena.size_of(data) == round_up(size, getpagesize()));
      live.emplace_back(data, size, random(), contents);
    } else if (choice < 90 && !live.empty()) {
      std::swap(live[random() % live.size()], live.back());
      CHECK(live.back().intact());
      f.arena.free(live.back().data);
      live.pop_back();
    } else if (choice < 95) {
      f.arena.end_batch();
    } else if (choice < 98) {
      f.tend_for(500ms);
    } else {
      f.arena.give_back();
      CHECK(f.kept() == 0);
    }
    CHECK(f.kept() <= cache);
  }
  CHECK(std::ranges::all_of(live, &Marked::intact));
}

NumpyHandler& hooked_malloc() {
  static NumpyHandler stock{
      .name = {"malloc"},
      .version = NumpyHandler::kVersion,
      .context = nullptr,
      .malloc = [](void*, size_t size) { return std::malloc(size); },
      .calloc = [](void*, size_t count, size_t size) { return std::calloc(count, size); },
      .realloc = [](void*, void* data, size_t size) { return std::realloc(data, size); },
      .free = [](void*, void* data, size_t) { std::free(data); }};
  return numpy_handler(stock);
}

}  // namespace

TEST(arena_keeps_contents_apart_and_zeroes_them_as_the_model_does) {
  follow_model(1, kCapacity);
  follow_model(2, 5 * kMiB);
}

TEST(arena_serves_threads_that_free_each_others_memory_while_it_is_tended) {
  const Host host;
  start(host.headroom(), {});
  std::mutex mutex;
  std::vector<std::optional<Marked>> shelf(16);
  const auto work = [&](uint64_t seed) {
    std::mt19937_64 random(seed);
    for (int step = 0; step < 200; ++step) {
      const uint64_t size = kSmallest + random_size(random, 21);
      const Contents contents = random_contents(random);
      void* data = allocate(size, contents);
      if (data == nullptr) continue;  // memory is said to be short
      std::optional mine = Marked(data, size, random(), contents);
      {
        const std::scoped_lock lock(mutex);
        std::swap(mine, shelf[random() % shelf.size()]);
      }
      CHECK(!mine || (mine->intact() && size_of(mine->data) >= mine->size && release(mine->data)));
      if (step % 50 == 49) release_idle(true);
      if (step % 10 == 9) release_idle(false);
      end_batch();
    }
  };
  {
    const std::jthread first(work, 1);
    const std::jthread second(work, 2);
    work(3);
  }
  for (const auto& left : shelf) CHECK(left && left->intact());
}

TEST(arena_keeps_the_recent_peak_and_forgets_an_old_one) {
  Fixture f;
  std::byte* first = f.filled(40 * kMiB);
  CHECK(std::bit_cast<uintptr_t>(first) % kChunk == 0);
  f.arena.free(first);
  CHECK(resident(first, 40 * kMiB) == 40 * kMiB);
  f.arena.end_batch();
  for (int batch = 1; batch < 32; ++batch) {
    CHECK(f.kept() == 40 * kMiB);
    f.arena.free(f.filled(8 * kMiB));
    f.arena.end_batch();
  }
  CHECK(resident(first, 40 * kMiB) == 10 * kMiB);
}

TEST(arena_keeps_a_large_peak_only_once_most_batches_reach_it) {
  Fixture f;
  const auto batch = [&](uint64_t size) {
    f.arena.free(f.filled(size));
    const uint64_t kept_at_once = f.kept();
    f.arena.end_batch();
    return kept_at_once;
  };
  for (int round = 0; round < 4; ++round) {
    for (int small = 0; small < 3; ++small) CHECK(batch(8 * kMiB) <= 10 * kMiB);
    CHECK(batch(60 * kMiB) == 32 * kMiB && f.kept() == 10 * kMiB);
  }
  for (int round = 0; round < 13; ++round) batch(60 * kMiB);
  CHECK(batch(60 * kMiB) == 60 * kMiB && f.kept() == 60 * kMiB);
}

TEST(arena_leaves_alone_a_mapping_that_is_in_its_way) {
  Fixture f;
  std::byte* first = f.filled(8 * kMiB);
  void* place = first + (20 * kMiB);
  CHECK(mmap(place, kMiB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == place);
  const Marked foreign(place, kMiB, 1, Contents::kZeros);
  CHECK(!f.arena.contains(place));
  CHECK(f.arena.allocate(40 * kMiB, Contents::kZeros) == nullptr);
  CHECK(f.arena.allocate(400 * kMiB, Contents::kAny) == nullptr);
  f.arena.free(f.filled(8 * kMiB));
  f.arena.give_back();
  CHECK(foreign.intact() && f.kept() == 0);
}

// Each try reads the headroom and makes a mapping, which takes far longer than malloc does.
TEST(arena_that_could_not_grow_does_not_try_again_at_each_allocation) {
  Fixture f;
  f.tend_for(250ms);
  void* place = f.filled(8 * kMiB) + (10 * kMiB);
  CHECK(mmap(place, kMiB, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == place);
  CHECK(f.arena.allocate(kSmallest, Contents::kAny) == nullptr);
  CHECK(munmap(place, kMiB) == 0);
  CHECK(f.arena.allocate(kSmallest, Contents::kAny) == nullptr);
  f.tend_for(5s);
  f.filled(kSmallest);
}

TEST(arena_keeps_little_more_than_its_peak_when_no_gap_fits) {
  Fixture f;
  std::byte* first = f.filled(30 * kMiB);
  f.filled(kSmallest);
  f.arena.free(first);
  f.filled(32 * kMiB);
  CHECK(resident(first, 64 * kMiB) <= 44 * kMiB);
}

TEST(arena_gives_everything_free_back_when_idle_but_not_while_busy) {
  Fixture f;
  std::byte* small = f.filled(kSmallest);
  for (int step = 0; step < 40; ++step) {
    f.arena.free(f.filled(8 * kMiB));
    f.tend_for(500ms);
    CHECK(f.kept() == 8 * kMiB);
  }
  f.tend_for(1s);
  CHECK(resident(small, 10 * kMiB) == kSmallest && small[kSmallest - 1] == std::byte{1});
}

TEST(arena_keeps_nothing_and_declines_while_memory_is_short) {
  for (const bool told : {true, false}) {
    Fixture f;
    std::byte* held = f.filled(8 * kMiB);
    f.arena.free(f.filled(8 * kMiB));
    if (!told) f.host.leave(520 * kMiB);
    f.arena.release_idle(told, 0, f.now);
    CHECK(resident(held, 16 * kMiB) == 8 * kMiB);
    CHECK(f.arena.allocate(kSmallest, Contents::kAny) == nullptr);
    f.arena.free(held);
    CHECK(resident(held, 16 * kMiB) == 0);
    f.host.leave(60'000 * kMiB);
    f.tend_for(250ms);
    CHECK(f.filled(kSmallest) == held);
  }
}

TEST(arena_counts_what_malloc_keeps_against_the_same_headroom) {
  Fixture f;
  f.arena.free(f.filled(8 * kMiB));
  f.host.leave(560 * kMiB);
  CHECK(!f.arena.release_idle(false, 8 * kMiB, f.now) && f.kept() == 8 * kMiB);
  CHECK(f.arena.release_idle(false, 16 * kMiB, f.now) && f.kept() == 0);
}

TEST(arena_can_be_read_past_an_allocation_whose_neighbour_was_given_back) {
  Fixture f;
  const volatile std::byte* held = f.filled(kChunk);
  CHECK(held[kChunk] == std::byte{0});
  f.arena.free(f.filled(4 * kChunk));
  f.arena.give_back();
  CHECK(held[kChunk - 1] == std::byte{1} && held[kChunk] == std::byte{0});
  CHECK(f.filled(kChunk) == held + kChunk);
}

TEST(arena_declines_what_does_not_fit_and_gives_back_as_much) {
  Fixture f;
  f.arena.free(f.filled(20 * kMiB));
  f.host.leave(560 * kMiB);
  std::byte* held = f.filled(12 * kMiB);  // this needs no growth
  CHECK(f.arena.allocate(10 * kMiB, Contents::kAny) == nullptr);
  CHECK(resident(held, 22 * kMiB) == 12 * kMiB);
  for (const uint64_t size : {kCapacity, kCapacity + 1, UINT64_MAX}) {
    CHECK(Fixture(0).arena.allocate(kSmallest, Contents::kAny) == nullptr);
    Fixture other;
    other.filled(kSmallest);
    CHECK(other.arena.allocate(size, Contents::kAny) == nullptr);
  }
}

TEST(arena_leaves_what_is_not_written_out_of_memory) {
  Fixture f;
  f.arena.free(f.filled(40 * kMiB));
  auto* zeros = static_cast<std::byte*>(f.arena.allocate(40 * kMiB, Contents::kZeros));
  CHECK(resident(zeros, 40 * kMiB) == 0);
  f.arena.free(zeros);
  for (int round = 0; round < 3; ++round) {
    auto* sparse = static_cast<std::byte*>(f.arena.allocate(400 * kMiB, Contents::kAny));
    for (uint64_t at = 0; at < 400 * kMiB; at += kChunk) sparse[at] = std::byte{1};
    CHECK(resident(sparse, 400 * kMiB) == 200 * static_cast<uint64_t>(getpagesize()));
    f.arena.free(sparse);
  }
}

TEST(arena_keeps_a_very_large_temporary_once_it_has_seen_one_filled) {
  Fixture f;
  f.arena.free(f.filled(80 * kMiB));
  CHECK(f.kept() == 0);
  f.arena.free(f.filled(80 * kMiB));
  CHECK(f.kept() == 80 * kMiB);
}

TEST(arena_in_a_forked_child_is_private_and_closed_until_started) {
  const Host host;
  start(host.headroom(), {});
  const Marked before(allocate(kMiB, Contents::kAny), kMiB, 1, Contents::kAny);
  CHECK(succeeded(in_child([&] {
    CHECK(before.intact() && release(before.data));
    CHECK(allocate(kMiB, Contents::kAny) == nullptr);
    start(host.headroom(), {});
    CHECK(Marked(allocate(kMiB, Contents::kZeros), kMiB, 2, Contents::kZeros).data == before.data);
  })));
  CHECK(before.intact() && allocate(kMiB, Contents::kAny) != nullptr);
}

TEST(collate_is_lent_blocks_first_and_they_come_back_even_with_no_cache) {
  const Host host;
  const NumpyHandler& numpy = hooked_malloc();
  const auto pool = new_pool(4 * kMiB);
  for (const uint64_t cache : {uint64_t{0}, kCapacity}) {
    start(host.headroom(), cache);
    std::ranges::fill(pool->allocate(4 * kMiB).bytes(), std::byte{0xff});
    collate_blocks::begin(pool, 0);
    void* small = numpy.malloc(numpy.context, kSmallest - 1);
    void* plain = numpy.malloc(numpy.context, kSmallest);
    const Marked zeros(numpy.calloc(numpy.context, kMiB / 4, 4), kMiB, 1, Contents::kZeros);
    collate_blocks::end();
    void* declined = numpy.malloc(numpy.context, kMiB);
    CHECK(pool->stats().live_blocks == 2 && size_of(declined) == (cache > 0 ? kMiB : 0));
    void* grown = numpy.realloc(numpy.context, zeros.data, 2 * kMiB);
    CHECK(zeros.intact_at(grown) && pool->stats().live_blocks == 1);
    void* foreign = aligned_alloc(getpagesize(), kMiB);
    for (void* data : {small, plain, declined, grown, foreign}) numpy.free(numpy.context, data, 0);
    CHECK(pool->stats().live_blocks == 0);
  }
}

TEST(numpy_realloc_keeps_the_contents_and_does_not_hold_a_large_array_twice) {
  const Host host;
  start(host.headroom(), {});
  const NumpyHandler& numpy = hooked_malloc();
  CHECK(numpy.calloc(numpy.context, (uint64_t{1} << 62) + kMiB, 4) == nullptr);
  Marked shrunk(numpy.malloc(numpy.context, kMiB), kMiB, 1, Contents::kAny);
  void* moved = numpy.realloc(numpy.context, shrunk.data, shrunk.size = 5000);
  CHECK(shrunk.intact_at(moved));
  numpy.free(numpy.context, moved, 0);
  const Marked large(numpy.malloc(numpy.context, 41 * kMiB), 41 * kMiB, 2, Contents::kAny);
  moved = numpy.realloc(numpy.context, large.data, 42 * kMiB);
  CHECK(large.intact_at(moved) && resident(large.data, 40 * kMiB) == 0);
  numpy.free(numpy.context, moved, 0);
}

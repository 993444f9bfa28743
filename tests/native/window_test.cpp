// How much of a pool a process maps, and what happens under RLIMIT_AS.
#include <sys/resource.h>

#include <deque>
#include <fstream>
#include <list>
#include <set>

#include "support.h"

namespace {

struct Mapped {
  uint64_t bytes = 0;
  std::set<std::string> lines;
};

// This process's mappings of pools, tables included.
Mapped mapped() {
  Mapped all;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("memfd:shmpool") == std::string::npos) continue;
    size_t dash = 0;
    const uint64_t start = std::stoull(line, &dash, 16);
    all.bytes += std::stoull(line.substr(dash + 1), nullptr, 16) - start;
    all.lines.insert(line);
  }
  return all;
}

void leave_addresses(uint64_t size) {
  const uint64_t used = std::stoull(os::read_text("/proc/self/statm")) * os::page_size();
  const rlimit limit{.rlim_cur = used + size, .rlim_max = RLIM_INFINITY};
  CHECK(setrlimit(RLIMIT_AS, &limit) == 0);
  void* const past = mmap(nullptr, 2 * size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (past != MAP_FAILED) skip("RLIMIT_AS has no effect here, as under an emulator");
}

// Messages of one block each, from a child, so that this process has mapped none of them.
std::vector<Handle> messages_from_a_child(Pool& pool, const std::vector<uint64_t>& sizes) {
  auto& handles = shared_with_children<std::array<Handle, 100>>();
  const Owner owner = pool.this_process();
  CHECK(succeeded(in_child([&] {
    for (uint64_t seed = 0; seed < sizes.size(); ++seed)
      handles.at(seed) = send(Filled::allocate(pool, sizes[seed], seed).block, owner);
  })));
  return {handles.begin(), handles.begin() + std::ssize(sizes)};
}

}  // namespace

TEST(process_that_keeps_its_blocks_maps_little_more_than_those_in_few_mappings) {
  for (const uint64_t size : {kMiB / 10, (3 * kMiB) + 1, 9 * kMiB, 33 * kMiB}) {
    const auto pool = new_pool(0);
    CHECK(mapped().bytes < 4 * kMiB);
    std::list<Filled> kept;
    while (kept.size() * size < 300 * kMiB)
      kept.push_back(Filled::allocate(*pool, size, kept.size()));
    CHECK(mapped().bytes < pool->stats().reserved_bytes * 4 / 3 && mapped().lines.size() < 50);
    for (const Filled& filled : kept) CHECK(filled.intact());
  }
}

TEST(blocks_of_varying_sizes_soon_need_no_new_mapping) {
  for (const uint64_t largest : {kMiB, 8 * kMiB, 40 * kMiB}) {
    const auto pool = new_pool(16 * largest);
    std::mt19937_64 random(largest);
    std::deque<Block> held;
    int changes = 0;
    Mapped before;
    for (int step = 0; step < 1000; ++step) {
      held.push_back(pool->allocate(1 + (random() % largest)));
      if (held.size() > 8) held.pop_front();
      if (step < 500) continue;
      const Mapped now = mapped();
      changes += std::exchange(before, now).lines != now.lines ? 1 : 0;
      CHECK(now.bytes < (pool->stats().reserved_bytes * 5 / 4) + (70 * kMiB));
    }
    CHECK(changes <= 10);
  }
}

TEST(trim_and_fork_leave_only_the_held_blocks_mapped_at_their_addresses) {
  const auto pool = new_pool(0);
  pool->allocate(300 * kMiB);
  std::list<Filled> kept;
  std::list<Block> passing;
  for (uint64_t seed = 0; seed < 4; ++seed) {
    passing.push_back(pool->allocate(60 * kMiB));
    kept.push_back(Filled::allocate(*pool, kMiB + 1, seed));
    if (seed % 2 == 0) kept.back().block.make_private();
  }
  passing.clear();
  const auto check_kept = [&] {
    CHECK(mapped().bytes < 24 * kMiB);
    for (const Filled& filled : kept) CHECK(filled.intact());
    const Block& shared = kept.back().block;
    CHECK(receive(*pool, send(shared)).bytes().data() == shared.bytes().data());
    CHECK(arrives_intact(*pool, 70 * kMiB));
  };
  CHECK(mapped().bytes > 300 * kMiB);
  CHECK(succeeded(in_child([&] {
    check_kept();
    kept.front().fill(99);
  })));
  pool->trim();
  check_kept();
  kept.clear();
  CHECK(arrives_intact(*pool, 300 * kMiB));
}

TEST(limited_process_reads_more_than_it_can_map_and_keeps_addresses_free) {
  const auto pool = new_pool(0);
  const auto handles = messages_from_a_child(*pool, std::vector(20, 20 * kMiB));
  leave_addresses(200 * kMiB);
  for (uint64_t seed = 0; seed < handles.size(); ++seed) {
    CHECK(Filled(receive(*pool, handles[seed]), seed).intact());
    CHECK(os::address_space_left() > 110 * kMiB);
  }
}

TEST(block_that_cannot_be_mapped_is_a_shortage_and_goes_back) {
  const auto pool = new_pool(0);
  const auto other = new_pool(0);
  const auto handles = messages_from_a_child(*pool, {120 * kMiB, 80 * kMiB});
  leave_addresses(100 * kMiB);
  CHECK(thrown<Shortage>([&] { pool->receive(handles[0]); }) == "address_space");
  CHECK(thrown<Shortage>([&] { pool->allocate(120 * kMiB); }) == "address_space");
  CHECK(!pool->allocate_ahead(120 * kMiB, 0));
  CHECK(pool->stats().used_bytes == 80 * kMiB);
  // The idle window of another pool makes way.
  other->allocate(24 * kMiB);
  CHECK(os::address_space_left() < 80 * kMiB);
  CHECK(Filled(receive(*pool, handles[1]), 1).intact());
  pool->check_invariants();
}

TEST(process_that_closed_the_pools_descriptor_still_receives) {
  const auto pool = new_pool(0);
  const auto member = new_member(*pool);
  CHECK(close(member->file().number()) == 0);
  const Block first = pool->allocate(10 * kMiB);
  // The tables outgrow their first mappings too.
  pool->send(std::vector<const Block*>(4ULL * kChunkBlocks, &first));
  const Filled sent = Filled::allocate(*pool, 10 * kMiB, 1);
  Filled received(receive(*member, send(sent.block)), 1);
  CHECK(received.intact());
  received.fill(2);
  CHECK(Filled(sent.block, 2).intact());
}

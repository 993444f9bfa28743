// The pool within one process. A second member stands in for the receiver.
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/uio.h>

#include <list>

#include "support.h"

TEST(old_handle_does_not_open_a_later_message_in_the_same_block) {
  const auto sender = new_pool(kMiB);
  const auto receiver = new_member(*sender);
  const auto send_new = [&](uint64_t seed) {
    return send(Filled::allocate(*sender, 100, seed).block);
  };
  const Handle old = send_new(1);
  receiver->receive(old);
  const Handle later = send_new(2);
  CHECK(later.first == old.first);
  CHECK(is_stale(*receiver, old));
  CHECK(Filled(receive(*receiver, later), 2).intact());
  CHECK(is_stale(*receiver, later));
}

TEST(handle_opens_nothing_in_another_pool_with_the_same_history) {
  const auto one = new_pool(kMiB);
  const auto other = new_pool(kMiB);
  const Handle ones = send(one->allocate(1));
  const Handle others = send(other->allocate(1));
  CHECK(ones.first == others.first && ones.serial == others.serial);
  CHECK(is_stale(*other, ones));
}

TEST(block_stays_until_its_last_message_and_its_last_copy_are_gone) {
  const auto pool = new_pool(kMiB);
  const auto receiver = new_member(*pool);
  std::optional<Filled> sent = Filled::allocate(*pool, 100, 1);
  const std::array handles{send(sent->block), send(sent->block), send(sent->block)};
  sent.reset();
  receiver->receive(handles[0]);
  CHECK(pool->stats().live_blocks == 1);
  std::optional<Block> first = receive(*receiver, handles[1]);
  std::optional<Block> second = receive(*receiver, handles[2]);
  CHECK(first->bytes().data() == second->bytes().data());
  std::optional<Filled> copy = Filled(*first, 1);
  first.reset();
  second.reset();
  Filled::allocate(*pool, 100, 2);
  CHECK(copy->intact());
  copy.reset();
  CHECK(pool->stats().live_blocks == 0);
}

TEST(message_does_not_pass_to_a_later_channel_with_the_same_id) {
  const auto pool = new_pool(kMiB);
  const Block block = pool->allocate(1);
  const Owner dropped = owner_of(pool->open_channel());
  const Handle handle = send(block, dropped);
  const Block later = pool->open_channel();
  CHECK(later.id() == dropped.id);
  pool->reap();
  CHECK(is_stale(*pool, handle));
}

TEST(dropping_a_channel_ends_the_channels_that_only_its_messages_hold) {
  const auto pool = new_pool(kMiB);
  const auto other = new_pool(0);
  for (const auto& home : {pool, other}) {
    std::optional<Block> outermost = home->open_channel();
    Owner owner = owner_of(*outermost);
    for (int depth = 0; depth < 3; ++depth) {
      const Block inner = pool->open_channel();
      send(inner, std::exchange(owner, owner_of(inner)));
    }
    send(pool->allocate(100), owner);
    CHECK(pool->stats().used_bytes == 100);
    outermost.reset();
    CHECK(pool->stats().used_bytes == 0);
  }
}

TEST(loop_that_abandons_channels_and_their_messages_does_not_grow_the_tables) {
  const auto pool = new_pool(kMiB);
  const auto other = new_pool(0);
  const Block block = pool->allocate(1);
  const std::vector<const Block*> message(kChunkBlocks / 4, &block);
  for (const auto& home : {pool, other}) {
    for (int round = 0; round < 10; ++round) {
      const Block channel = home->open_channel();
      pool->send(message, owner_of(channel));
    }
    CHECK(pool->header().ledger.chunks == 1);
  }
}

TEST(request_of_any_size_that_cannot_fit_is_a_shortage) {
  const auto pool = new_pool(kMiB);
  const Block held = pool->allocate(100);
  for (const uint64_t size : {uint64_t{1} << 62, UINT64_MAX}) {
    CHECK(thrown<Shortage>([&] { pool->allocate(size); }) == "largest_pool");
    CHECK(!pool->allocate_ahead(size, 0));
  }
}

TEST(block_for_later_is_refused_when_memory_would_leave_no_room_after_it) {
  const auto pool = Pool::create(made_up_host(100 * kMiB), {.size = 0, .max_size = {}}, {});
  CHECK(pool->allocate_ahead(kMiB, 8 * kMiB).has_value());
  CHECK(!pool->allocate_ahead(kMiB, 100 * kMiB));
}

TEST(idle_memory_goes_back_early_only_when_memory_is_short) {
  constexpr uint64_t kAmple = 32768 * kMiB;
  const auto pool =
      Pool::create(made_up_host(kAmple), {.size = 0, .max_size = {}}, {.idle_seconds = 1000});
  pool->allocate(8 * kMiB);
  usleep(600'000);  // longer than a running loader leaves a block unused
  tend_now(*pool);
  CHECK(pool->stats().reserved_bytes == 8 * kMiB);
  const Filled kept = Filled::allocate(*pool, kMiB, 1);
  made_up_host(100 * kMiB);
  tend_now(*pool);
  // The rest of the slab that was just used stays, unless this process was held up meanwhile.
  CHECK(pool->stats().reserved_bytes <= 2 * kMiB && kept.intact());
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

TEST(few_small_blocks_keep_only_their_own_pages_after_a_trim) {
  const auto pool = new_pool(0);
  const uint64_t tables = bytes_in_memory(*pool);
  std::list<Filled> kept;
  std::list<Block> passing;
  for (uint64_t seed = 0; seed < 8; ++seed) {
    passing.push_back(pool->allocate(kMiB));
    kept.push_back(Filled::allocate(*pool, os::page_size(), seed));
  }
  passing.clear();
  pool->trim();
  CHECK(pool->stats().reserved_bytes == 8 * os::page_size());
  CHECK(bytes_in_memory(*pool) <= tables + (10 * os::page_size()));
  for (const Filled& filled : kept) CHECK(filled.intact());
}

TEST(huge_page_that_could_not_be_split_goes_back_later) {
  for (const bool by_trim : {true, false}) {
    const auto pool = new_pool(0, {}, {.idle_seconds = 0});
    std::optional<Block> kept = pool->allocate(100);
    if (!pool->header().huge_pages) skip("this kernel gave no huge page");
    const uint64_t before = bytes_in_memory(*pool);
    // A page that lies in a pipe is in use.
    std::array<int, 2> ends{};
    const iovec page{.iov_base = kept->bytes().data(), .iov_len = 1};
    CHECK(pipe(ends.data()) == 0 && vmsplice(ends[1], &page, 1, 0) == 1);
    tend_now(*pool);
    CHECK(pool->stats().reserved_bytes == os::page_size());
    for (const int end : ends) close(end);
    if (!by_trim) kept.reset();
    by_trim ? pool->trim() : tend_now(*pool);
    CHECK(bytes_in_memory(*pool) == before - kSlab + pool->stats().reserved_bytes);
  }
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

// Threads that allocate, trim, fork, and release each other's blocks.
#include <deque>
#include <mutex>
#include <thread>

#include "support.h"

TEST(blocks_passed_between_threads_keep_their_contents) {
  const auto sender = new_pool(kMiB, {}, {.idle_seconds = 0});
  const auto receiver = new_member(*sender);
  const auto sharing = new_pool(0);
  std::mutex mutex;
  std::deque<Filled> passed;
  const auto work = [&](uint64_t seed) {
    std::mt19937_64 random(seed);
    for (int step = 0; step < 1000; ++step) {
      Filled made =
          Filled::allocate(*sender, random_size(random, step % 50 == 0 ? 22 : 12), random());
      if (step % 100 == 0) receiver->trim();
      if (step % 100 == 50) thrown<std::system_error>([&] { tend_now(*sender); });  // if busy
      std::unique_lock lock(mutex);
      passed.push_back(std::move(made));
      if (passed.size() < 40) continue;
      const Filled taken = std::move(passed.front());
      passed.pop_front();
      lock.unlock();
      const Block channel = sharing->open_channel();
      send(taken.block, owner_of(channel));  // and never read
      const Filled received(receive(*receiver, send(taken.block, owner_of(channel))), taken.seed);
      CHECK(taken.intact() && received.intact());
    }
  };
  {
    std::vector<std::jthread> threads;
    threads.reserve(4);
    for (uint64_t seed = 0; seed < 4; ++seed) threads.emplace_back(work, seed);
  }
  passed.clear();
  sender->check_invariants();
  CHECK(sender->stats().used_bytes == 0);
}

// One thread drops its last copy of a block while the other receives that block again.
TEST(late_release_on_one_thread_does_not_undo_a_new_hold_on_another) {
  const auto sender = new_pool(kMiB);
  const auto receiver = new_member(*sender);
  for (uint64_t seed = 0; seed < 300; ++seed) {
    std::optional<Filled> sent = Filled::allocate(*sender, 64, seed);
    std::optional<Block> first = receive(*receiver, send(sent->block));
    const Handle again = send(sent->block);
    sent.reset();
    std::jthread dropper([&] { first.reset(); });
    const Filled second(receive(*receiver, again), seed);
    dropper.join();
    Filled::allocate(*sender, 64, ~seed);
    CHECK(second.intact());
  }
}

TEST(blocks_are_released_on_one_thread_while_the_tables_grow_on_another) {
  const auto pool = new_pool(kMiB);
  std::deque<Filled> passing;
  std::deque<Filled> kept;
  for (uint64_t seed = 0; seed < kChunkBlocks; ++seed)
    passing.push_back(Filled::allocate(*pool, 64, seed));
  {
    const std::jthread dropper([&] {
      for (; !passing.empty(); usleep(10)) {
        CHECK(passing.front().intact());
        passing.pop_front();
      }
    });
    for (uint64_t seed = 0; seed < 5ULL * kChunkBlocks; ++seed)
      kept.push_back(Filled::allocate(*pool, 64, ~seed));
  }
  for (const Filled& filled : kept) CHECK(filled.intact());
  CHECK(pool->stats().live_blocks == kept.size());
  pool->check_invariants();
}

TEST(child_forked_among_busy_threads_keeps_its_blocks_and_can_use_the_pool) {
  const auto pool = new_pool(kMiB);
  const std::jthread busy([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      CHECK(Filled(receive(*pool, send(Filled::allocate(*pool, 64, 0).block)), 0).intact());
      usleep(50);
    }
  });
  for (uint64_t seed = 1; seed < 20; ++seed) {
    std::optional<Filled> filled = Filled::allocate(*pool, 64, seed);
    const pid_t child = in_child([&] { CHECK(arrives_intact(*pool, 64) && filled->intact()); });
    filled.reset();
    CHECK(succeeded(child));
  }
}

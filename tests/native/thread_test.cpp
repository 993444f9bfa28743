// Threads that allocate, trim, and release each other's blocks.
#include <deque>
#include <mutex>
#include <thread>

#include "support.h"

TEST(blocks_passed_between_threads_keep_their_contents) {
  const auto sender = new_pool(kMiB);
  const auto receiver = Pool::attach(Headroom(), sender->fd());
  std::mutex mutex;
  std::deque<Filled> passed;
  const auto work = [&](uint64_t seed) {
    std::mt19937_64 random(seed);
    for (int step = 0; step < 3000; ++step) {
      Filled made =
          Filled::allocate(*sender, random_size(random, step % 50 == 0 ? 22 : 12), random());
      if (step % 100 == 0) receiver->trim();
      std::unique_lock lock(mutex);
      passed.push_back(std::move(made));
      if (passed.size() < 40) continue;
      Filled taken = std::move(passed.front());
      passed.pop_front();
      lock.unlock();
      const Filled received(std::move(receiver->receive(send(*sender, taken.block)).at(0)),
                            taken.seed);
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

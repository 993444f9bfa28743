#include "pool/housekeeping.h"

#include <chrono>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <vector>

namespace shmpool::housekeeping {
namespace {

struct Duty {
  std::shared_ptr<Pool> pool;
  Owner trainer{};
  void (*chore)(bool) = nullptr;
};

struct State {
  std::mutex mutex;
  bool running = false;
  std::vector<std::shared_ptr<Pool>> attached;
  Duty duty;
};

// A forked child leaves its parent's state alone, since the mutex may be taken, and starts afresh.
State& state() {
  static State* current = (os::on_fork(nullptr, nullptr, [] { current = new State; }), new State);
  return *current;
}

void serve_trainer() {
  std::unique_lock lock(state().mutex);
  const Duty duty = state().duty;
  lock.unlock();
  if (!duty.pool) return;
  if (!duty.pool->process_lives(duty.trainer)) {
    // A worker that is not stuck in the dataset notices too, and has this long to end in order.
    std::this_thread::sleep_for(std::chrono::seconds(3));
    std::_Exit(0);
  }
  duty.chore(duty.pool->headroom().is_short());
}

void detach_deserted_pools() {
  for (const auto& pool : Pool::all()) {
    const Header& header = pool->header();
    if (pool->process_lives(header.creator)) continue;
    pool->reap();
    if (header.ledger.live_claims > 0) continue;
    const std::scoped_lock lock(state().mutex);
    std::erase(state().attached, pool);
  }
}

void tend_pools() {
  for (const auto& pool : Pool::all()) pool->tend();
}

void* run(void* /*unused*/) {
  while (true) {
    std::this_thread::sleep_for(std::chrono::milliseconds(250));
    for (const auto job : {serve_trainer, detach_deserted_pools, tend_pools}) {
      try {
        job();
      } catch (const std::exception&) {
        continue;  // a busy lock or a lack of descriptors; the next round tries again
      }
    }
  }
}

}  // namespace

void start() {
  const std::scoped_lock lock(state().mutex);
  state().running = state().running || os::start_thread(run);
}

void start_if_grown() {
  constexpr uint64_t kWorthwhile = 16 << 20;
  for (const auto& pool : Pool::all()) {
    if (pool->header().reserved_bytes > pool->header().size + kWorthwhile) start();
  }
}

void keep_attached(std::shared_ptr<Pool> pool) {
  start();
  const std::scoped_lock lock(state().mutex);
  state().attached.push_back(std::move(pool));
}

void serve(std::shared_ptr<Pool> pool, const Owner& trainer, void (*chore)(bool)) {
  start();
  const std::scoped_lock lock(state().mutex);
  state().duty = {.pool = std::move(pool), .trainer = trainer, .chore = chore};
}

}  // namespace shmpool::housekeeping

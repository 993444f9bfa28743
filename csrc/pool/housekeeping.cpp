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

void detach_if_deserted(const std::shared_ptr<Pool>& pool) {
  if (pool->process_lives(pool->header().creator)) return;
  if (pool->has_unread_messages()) return;
  const std::scoped_lock lock(state().mutex);
  std::erase(state().attached, pool);
}

// A lock may be busy, or descriptors short. The next round tries again.
void attempt(const std::function<void()>& job) try { job(); } catch (const std::exception&) {
  return;
}

void* run(void* /*unused*/) {
  while (true) {
    std::this_thread::sleep_for(std::chrono::milliseconds(250));
    attempt(serve_trainer);
    for (const auto& pool : Pool::all()) {
      attempt([&] { pool->tend(); });
      attempt([&] { detach_if_deserted(pool); });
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

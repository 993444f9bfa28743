#include "pool/housekeeping.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <vector>

namespace shmpool::housekeeping {
namespace {

using SteadyClock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kRound(250);

struct Duty {
  std::shared_ptr<Pool> pool;
  Owner trainer{};
  void (*chore)(bool) = nullptr;
};

struct State {
  [[nodiscard]] bool is_paused() const { return pauses > 0 && !duty.pool; }

  std::mutex mutex;
  std::condition_variable changed;
  bool wanted = false, running = false;
  int pauses = 0;
  int ended_thread = 0;  // its id, until the kernel is seen to have forgotten it
  // Kept across pauses, or a program that forks often would never get a round.
  SteadyClock::time_point next_round = SteadyClock::now() + kRound;
  std::vector<std::shared_ptr<Pool>> attached;
  Duty duty;
};

// A forked child leaves its parent's state alone, since the mutex may be taken, and starts afresh.
State& state() {
  static State* current = (os::on_fork(nullptr, nullptr, [] { current = new State; }), new State);
  return *current;
}

// One member looks for all, and all of them together spend at most 0.5% of the time on it.
void look_at_headroom(const Pool& pool) {
  constexpr uint64_t kShortest = std::chrono::nanoseconds(kRound).count() * 4 / 5;
  constexpr uint64_t kLongest = 10 * kShortest;
  HeadroomCache& headroom_cache = headroom_cache_of(pool);
  const uint64_t now = os::now();
  uint64_t due = headroom_cache.due;
  if (now < due || !headroom_cache.due.compare_exchange_strong(due, now + kShortest)) return;
  const auto began = os::thread_cpu_time();
  headroom_cache.is_short = pool.headroom().is_short();
  if (headroom_cache.is_wanted.exchange(false)) {
    const MemoryLimit room = pool.headroom().tightest();
    headroom_cache.headroom = room.available + room.doubtful;
    headroom_cache.limit = room.limit;
  }
  const uint64_t took = (os::thread_cpu_time() - began).count();
  headroom_cache.due = now + std::clamp(200 * took, kShortest, kLongest);
}

void serve_trainer(const Duty& duty) {
  if (!duty.pool->process_lives(duty.trainer)) {
    // A worker that is not stuck in the dataset notices too, and has this long to end in order.
    std::this_thread::sleep_for(std::chrono::seconds(3));
    std::_Exit(0);
  }
  duty.chore(headroom_cache_of(*duty.pool).is_short);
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

void make_round(const Duty& duty) {
  const auto pools = Pool::all();
  for (const auto& pool : pools) {
    if (pool == duty.pool || headroom_cache_of(*pool).is_wanted)
      attempt([&] { look_at_headroom(*pool); });
  }
  if (duty.pool) attempt([&] { serve_trainer(duty); });
  for (const auto& pool : pools) {
    attempt([&] { pool->release_idle(); });
    attempt([&] { detach_if_deserted(pool); });
  }
}

void* run(void* /*unused*/) {
  State& own = state();
  std::unique_lock lock(own.mutex);
  while (!own.changed.wait_until(lock, own.next_round, [&] { return own.is_paused(); })) {
    const Duty duty = own.duty;
    lock.unlock();
    make_round(duty);
    lock.lock();
    own.next_round = SteadyClock::now() + kRound;
  }
  own.running = false;
  own.ended_thread = os::thread_id();
  own.changed.notify_all();
  return nullptr;
}

// Needs the mutex.
void start_if_wanted(State& own) {
  if (own.wanted && !own.running && !own.is_paused()) own.running = os::start_thread(run);
}

}  // namespace

HeadroomCache& headroom_cache_of(const Pool& pool) {
  return pool.header().members[pool.header().creator.id].headroom_cache;
}

void start() {
  const std::scoped_lock lock(state().mutex);
  state().wanted = true;
  start_if_wanted(state());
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
  std::erase(state().attached, pool);
  state().attached.push_back(std::move(pool));
}

void serve(std::shared_ptr<Pool> pool, const Owner& trainer, void (*chore)(bool)) {
  {
    const std::scoped_lock lock(state().mutex);
    state().duty = {.pool = std::move(pool), .trainer = trainer, .chore = chore};
  }
  start();
}

std::pair<uint64_t, uint64_t> last_headroom(const Pool& pool) {
  HeadroomCache& headroom_cache = headroom_cache_of(pool);
  headroom_cache.is_wanted = true;
  return {headroom_cache.limit, headroom_cache.headroom};
}

Pause::Pause() : state_(&state()) {
  const std::scoped_lock lock(state().mutex);
  ++state().pauses;
  state().changed.notify_all();
}

// NOLINTNEXTLINE(bugprone-exception-escape): state() throws only at its first call, which is over
Pause::~Pause() {
  if (state_ != &state()) return;
  const std::scoped_lock lock(state().mutex);
  --state().pauses;
  start_if_wanted(state());
}

bool Pause::is_pending() const {
  State& own = state();
  const std::scoped_lock lock(own.mutex);
  if (own.ended_thread != 0 && !os::thread_exists(own.ended_thread)) own.ended_thread = 0;
  return state_ == &own && own.is_paused() && (own.running || own.ended_thread != 0);
}

void Pause::wait() const {
  const auto deadline = SteadyClock::now() + std::chrono::seconds(1);
  State& own = state();
  std::unique_lock lock(own.mutex);
  own.changed.wait_until(lock, deadline, [&] { return !own.running || !own.is_paused(); });
  lock.unlock();
  while (is_pending() && SteadyClock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::microseconds(10));
}

}  // namespace shmpool::housekeeping

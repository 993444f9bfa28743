// A native thread for what must happen while the program is busy elsewhere: looking at the
// headroom, giving idle memory back, letting go of other processes' pools, and ending a worker
// whose trainer has died. It takes no signal and never runs Python.
// Locking: a mutex of its own, which is never held together with another.
#pragma once

#include <memory>
#include <utility>

#include "pool/pool.h"

namespace shmpool::housekeeping {

// Starts the thread, unless it runs. A forked child has none until it calls this.
void start();
// Starts it if some pool has grown by enough to be worth a thread.
void start_if_grown();
// Keeps another process's pool attached, until that process is dead and its messages are read.
void keep_attached(std::shared_ptr<Pool> pool);
// In a worker: ends this process soon after `trainer`, and calls `chore` in every round.
void serve(std::shared_ptr<Pool> pool, const Owner& trainer, void (*chore)(bool memory_is_short));
HeadroomCache& headroom_cache_of(const Pool& pool);
// The tightest limit and its headroom at the last look, or zeros before the first. This reads no
// file, and looks are taken only while somebody keeps asking.
std::pair<uint64_t, uint64_t> last_headroom(const Pool& pool);

// While one exists there is no thread, so that the program can fork with none but its own.
// A worker's thread goes on, since it must end the worker even if the dataset forks and then hangs.
class Pause {
 public:
  Pause();
  Pause(const Pause&) = delete;
  Pause& operator=(const Pause&) = delete;
  ~Pause();

  // Whether the thread has yet to end.
  [[nodiscard]] bool is_pending() const;
  // Gives up after a second, since the thread may be waiting for a process that is stopped.
  void wait() const;

 private:
  const void* state_;  // a forked child has another, which this pause does not count in
};

}  // namespace shmpool::housekeeping

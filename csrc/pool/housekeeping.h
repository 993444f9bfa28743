// A native thread for what must happen while the program is busy elsewhere: giving idle memory
// back, letting go of other processes' pools, and ending a worker whose trainer has died.
// Locking: a mutex of its own, which is never held together with another.
#pragma once

#include <memory>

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

}  // namespace shmpool::housekeeping

// What a process shows of itself to its trainer and to `shmpool status`. No hold depends on it.
// Locking: none; each field is atomic.
#pragma once

#include <atomic>
#include <cstdint>

namespace shmpool {

struct Member {
  std::atomic<uint32_t> slot;  // its own place in the header
  std::atomic<int32_t> pid;
  std::atomic<int32_t> worker_id;  // -1 if it is not a worker
  std::atomic<uint64_t> activity;  // a number that Python gives meaning to
  std::atomic<uint64_t> since;     // on os::now()'s clock
  std::atomic<int64_t> batch;
  std::atomic<uint64_t> answer;  // the trainer's reply to a worker that waits for room

  // For a slot that has just been taken.
  void reset() {
    pid = 0;
    worker_id = -1;
    activity = answer = 0;
  }
};

}  // namespace shmpool

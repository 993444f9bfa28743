// What a process shows of itself to its trainer and to `shmpool status`. No hold depends on it.
// Locking: none; each field is atomic.
#pragma once

#include <atomic>
#include <cstdint>

namespace shmpool {

// What the members of a pool know of its room. Whoever finds a look due takes it, for all.
struct HeadroomCache {
  std::atomic<uint64_t> due;    // on os::now()'s clock
  std::atomic<bool> is_short;   // as Headroom::is_short()
  std::atomic<bool> is_wanted;  // a trainer has asked for the headroom since the last look
  std::atomic<uint64_t> need;   // the size of pool at which no worker would have waited for room
  std::atomic<uint64_t> limit, headroom;  // the tightest limit, and what may be left of it
};

// How far a worker has got with its trainer's request for its Python stack.
enum class StackRequest : uint8_t { kNone, kMade, kWaitsForGil, kAnswered };

struct Member {
  std::atomic<uint32_t> slot;  // its own place in the header
  std::atomic<int32_t> pid;
  std::atomic<int32_t> worker_id;  // -1 if it is not a worker
  std::atomic<StackRequest> stack_request;
  std::atomic<uint64_t> loader;    // a number that the trainer chose, for a worker
  std::atomic<uint64_t> activity;  // a number that Python gives meaning to
  std::atomic<uint64_t> since;     // on os::now()'s clock
  std::atomic<int64_t> batch;
  std::atomic<int64_t> position;  // in the batch, of the sample that is being read; or -1
  std::atomic<uint64_t> answer;   // the trainer's reply to a worker that waits for room
  HeadroomCache headroom_cache;   // used only in the slot of the pool's creator

  // For a slot that has just been taken.
  void reset() {
    pid = 0;
    worker_id = -1;
    stack_request = StackRequest::kNone;
    loader = activity = answer = 0;
  }
};

}  // namespace shmpool

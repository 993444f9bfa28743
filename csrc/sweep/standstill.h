// Proof that nothing but the calling thread can write to Python's regions. A sweep compares a page
// and then replaces it, so a write between the two would be lost.
//
// The caller holds the GIL, but native code and system calls write to objects without it. So:
// - Signals are blocked on this thread.
// - Every thread of the program's waits, with no time-out, on a futex that only this process can
//   wake. All of them do so at one instant, so none is left to wake another.
// - At that instant shmpool's own threads hold no lock, whose release could wake one. They never
//   write to a region without the GIL.
// - A signal could run a handler on a waiting thread, so every handler is the interpreter's own.
// - The kernel has no pinned page and no ring of requests through which to write later.
// Locking: the caller keeps the GIL, and wakes no thread, for as long as the object exists.
#pragma once

#include <cstddef>
#include <span>
#include <stdexcept>
#include <vector>

#include "os/pagemap.h"
#include "os/process_state.h"

namespace shmpool::sweep {

// what() says why there can be no sweep now, as a clause for the log.
struct Unsafe : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Standstill {
 public:
  // `interpreter` is any address in the interpreter's binary. Throws Unsafe.
  explicit Standstill(const void* interpreter);

  // Whether the bytes are ordinary private memory, with no protection that a new mapping would
  // lose.
  [[nodiscard]] bool is_plain_memory(std::span<const std::byte> bytes) const;
  [[nodiscard]] size_t mapping_count() const { return ranges_.size(); }

 private:
  os::SignalsBlocked blocked_;
  std::vector<os::MappedRange> ranges_;
};

}  // namespace shmpool::sweep

// How much memory is a process's own. What a fork still shares with its parent is the parent's, so
// that the figures of a job's processes can be added up.
//
// The kernel's answer, in smaps, keeps the process from mapping or unmapping anything while it is
// worked out. Pagemap can be read a few microseconds at a time.
// Locking: none; one thread uses an object.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace shmpool {

// It is exact up to 16 GiB of writable mappings, and from a sample beyond. Without pagemap, all of
// the anonymous memory counts. A process that has ended has none.
uint64_t private_bytes(int pid);

// Follows one process in short steps, each of which goes on where the last one stopped.
class PrivateMemory {
 public:
  // `process` is its directory in /proc. A pass reads at most about `most_probes` runs of pages.
  PrivateMemory(std::string process, uint64_t most_probes);

  // Reads for about so many nanoseconds, or to the end of a pass.
  void advance(uint64_t time);
  // New memory shows after each step, and copies of the parent's pages after each pass. There is no
  // figure before the first whole pass.
  [[nodiscard]] std::optional<uint64_t> bytes() const;

 private:
  struct Probe {
    uintptr_t start;
    uint64_t pages;
    double weight;  // the bytes that each of its pages stands for
  };

  void begin_pass();
  void read_probes(uint64_t time);

  std::string process_;
  uint64_t most_probes_;
  std::string parent_;         // empty unless its pages have to be looked at too
  std::vector<Probe> probes_;  // those that this pass has yet to read
  double sum_ = 0;
  uint64_t own_ = 0;                                 // by the latest pass
  uint64_t anonymous_ = 0, anonymous_at_start_ = 0;  // now, and as this pass began
  // The anonymous memory that is still the parent's, by the latest pass.
  std::optional<uint64_t> inherited_;
};

}  // namespace shmpool

// A forked worker's sweep: when to look for the pages that reference counts have copied, and which
// of them to give back. docs/sweep.md describes the whole.
// Locking: the GIL, which the worker's own thread keeps throughout each call.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "limits/headroom.h"
#include "os/pagemap.h"
#include "sweep/budget.h"
#include "sweep/shared_copy.h"
#include "sweep/standstill.h"

namespace shmpool::sweep {

class Sweeper {
 public:
  // `interpreter` is any address in the interpreter's binary.
  Sweeper(std::shared_ptr<SharedCopy> copy, Headroom headroom, const void* interpreter);

  // Sweeps if that is due. `idle` is the nanoseconds for which the worker has just waited for work.
  // A failure only puts the sweep off, and sets obstacle().
  void between_batches(uint64_t idle);

  [[nodiscard]] uint64_t given_back() const { return given_back_; }  // in bytes, so far
  // What last kept a sweep from going on, or nothing.
  [[nodiscard]] const std::string& obstacle() const { return obstacle_; }

 private:
  // This worker's part in one region. The counts are of pages.
  struct Share {
    bool is_adopted = false;
    uint64_t copied = 0;          // the most that it has told the other workers of
    uint64_t retry_at = 1;        // adopting it is tried once it has copied this many
    std::vector<bool> was_freed;  // by page, once it is adopted
  };
  struct Sweep;

  bool is_due(uint64_t now);
  [[nodiscard]] uint64_t growth_in_a_pass() const;
  [[nodiscard]] size_t regions_due(uint64_t growth) const;
  void look_at_headroom(uint64_t now, uint64_t faulted);
  void run(uint64_t longest);
  void visit(Sweep& sweep, size_t index);
  void try_to_adopt(Sweep& sweep, size_t index, uint64_t copied);
  const Standstill& standstill(Sweep& sweep);
  void count_freed(Share& share, const Sweep& sweep, uint64_t pages);
  void pay_for_cpu();
  void end_pass();

  std::shared_ptr<SharedCopy> copy_;
  Headroom headroom_;
  const void* interpreter_;
  int pid_ = os::process_id();
  std::vector<Share> shares_;
  Budget budget_;
  std::string obstacle_;
  uint64_t given_back_ = 0;
  uint64_t fault_time_ = 0;  // what it costs to copy a page again
  uint64_t paid_until_ = 0;  // in this thread's CPU time
  uint64_t last_wait_ = 0;   // for other threads to come to rest, in the last sweep

  // A pass visits the regions in order, and may take several sweeps. Growth is in bytes, and is
  // judged by page faults, which cost one system call to count.
  size_t next_ = 0, due_ = 0;  // the region to visit next, and the one that this sweep stops at
  bool has_adopted_ = false;   // in an earlier pass
  uint64_t passed_at_ = 0;     // when the last pass ended
  uint64_t found_ = 0;         // the growth that this pass has seen in regions
  uint64_t patience_ = 1;      // multiplies the growth in a pass, while they find little
  uint64_t faulted_at_pass_;
  uint64_t last_call_ = os::now(), next_count_ = 0;

  bool is_short_ = false;
  uint64_t next_look_time_ = 0, next_look_faulted_ = 0;
};

}  // namespace shmpool::sweep

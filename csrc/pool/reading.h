// A look at another process's pool, for `shmpool status`. The file is opened read-only and read
// with pread, because reading a hole through a mapping would allocate it. No number in it is
// trusted, and since it changes meanwhile, the figures need not add up exactly.
// Locking: none.
#pragma once

#include <cstdint>
#include <vector>

#include "pool/segment.h"

namespace shmpool {

struct MemberReading {
  Slot slot;
  int pid, worker_id;
  bool is_creator;
  uint64_t activity, since;
  int64_t batch;
  uint64_t held_bytes;
};

struct PoolReading {
  bool for_batches;
  uint64_t max_size, reserved_bytes, used_bytes, peak_used_bytes;
  std::vector<MemberReading> members;

  // Throws ForeignFile if the descriptor is not a pool of this release.
  static PoolReading take(int pid, int fd);
};

}  // namespace shmpool

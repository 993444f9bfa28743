// Which pages of the payload have memory behind them. The heap spans the whole payload; a block
// is handed out only once its range is backed. A page's bit is set after fallocate and cleared
// before the hole is punched, so at no instant does it promise a page that is not there.
// Locking: changes need the growth lock, and withdraw() the table lock as well. Reads need none.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "limits/headroom.h"
#include "pool/segment.h"

namespace shmpool {

class Backing {
 public:
  // Runs of whole pages, each within one slab.
  using Pieces = std::vector<Range>;

  Backing(const Segment& segment, const Headroom& headroom)
      : segment_(segment), headroom_(headroom) {}

  static uint64_t total(const Pieces& pieces);
  [[nodiscard]] uint64_t reserved() const { return segment_.header().reserved_bytes; }
  [[nodiscard]] bool covers(Range range) const;
  // What `range` lacks.
  [[nodiscard]] Pieces missing(Range range) const { return runs(range, false); }
  // The lowest `size` bytes that are not backed.
  [[nodiscard]] Pieces lowest_unbacked(uint64_t size) const;
  // The highest backed pages within `free`, up to `size` bytes, in slabs not used after `since`.
  [[nodiscard]] Pieces highest_idle(std::span<const Range> free, uint64_t size,
                                    uint64_t since) const;
  void note_use(Range range) const noexcept;

  // Backs all of the pieces, or throws and keeps none. If they `may_stay_unused` and a huge page is
  // slow to come, the rest get small pages, until make_huge_if_unused().
  void add(const Pieces& pieces, bool may_stay_unused = false) const;
  void make_huge_if_unused(Range range) const;
  // Giving back takes two steps, so that the slow one needs no table lock.
  void withdraw(const Pieces& pieces) const;
  void discard(const Pieces& pieces) const;
  // Gives back what a process that died while growing or trimming left behind, and the unbacked
  // parts of huge pages that the kernel could not split before.
  void recover() const;

 private:
  [[nodiscard]] Pieces runs(Range range, bool backed) const;
  [[nodiscard]] bool make_huge(Range slab, uint64_t whole) const;
  [[nodiscard]] bool collapse(Range slab) const;
  void mark(Range piece, bool backed) const;
  void punch_holes(Range range) const;
  bool punch(Range piece) const;

  const Segment& segment_;
  const Headroom& headroom_;
};

}  // namespace shmpool

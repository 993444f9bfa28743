#include "heap/heap.h"

#include <algorithm>
#include <tuple>

#include "os/errors.h"

namespace shmpool {
namespace {

// A fixed shuffle of the indices stands in for a treap's random priorities.
uint64_t priority(Heap::Index index) {
  const uint64_t mixed = index * 0x9e3779b97f4a7c15;
  return (mixed ^ (mixed >> 31)) * 0xd6e8feb86659fd93;
}

}  // namespace

std::vector<Heap::Index> Heap::rebuild(uint64_t size, std::span<const Range> taken) {
  state_ = {};
  Index last = 0;
  uint64_t end = 0;
  const auto free_up_to = [&](uint64_t offset) {
    invariant(end <= offset, "blocks do not overlap");
    if (end == offset) return;
    last = link_after(last, {.offset = end, .size = offset - end});
    insert(last);
  };
  std::vector<Index> indices;
  for (const Range& block : taken) {
    free_up_to(block.offset);
    last = link_after(last, {.offset = block.offset, .size = padded(block.size)});
    end = range(last).end();
    indices.push_back(last);
  }
  free_up_to(size);
  return indices;
}

std::optional<uint64_t> Heap::find(uint64_t size) const {
  const Index index = best_fit(size);
  if (index == 0) return {};
  return round_up(range(index).offset, alignment(size));
}

Heap::Index Heap::allocate(uint64_t size) {
  Index index = best_fit(size);
  if (index == 0) return 0;
  erase(index);
  const Range gap = range(index);
  if (const uint64_t start = round_up(gap.offset, alignment(size)); start > gap.offset) {
    extents_[index].range.size = start - gap.offset;
    insert(index);
    index = link_after(index, {.offset = start, .size = gap.end() - start});
  }
  Range& found = extents_[index].range;
  size = padded(size);
  if (found.size > size) {
    insert(link_after(index, {.offset = found.offset + size, .size = found.size - size}));
    found.size = size;
  }
  return index;
}

void Heap::free(Index index) {
  if (const Index after = extents_[index].after; after != 0 && extents_[after].free) {
    erase(after);
    absorb_next(index);
  }
  if (const Index before = extents_[index].before; before != 0 && extents_[before].free) {
    erase(before);
    absorb_next(before);
    index = before;
  }
  insert(index);
}

std::vector<Range> Heap::free_ranges() const {
  std::vector<Range> ranges;
  for (std::vector<Index> nodes{state_.root}; !nodes.empty();) {
    const Index node = nodes.back();
    nodes.pop_back();
    if (node == 0) continue;
    ranges.push_back(range(node));
    nodes.insert(nodes.end(), {extents_[node].left, extents_[node].right});
  }
  std::ranges::sort(ranges, {}, &Range::offset);
  return ranges;
}

// The smallest gap of that size may be too small once the block is aligned in it.
Heap::Index Heap::best_fit(uint64_t size) const {
  const Index index = smallest_of(padded(size));
  const uint64_t unit = alignment(size);
  if (index == 0 || round_up(range(index).offset, unit) + padded(size) <= range(index).end())
    return index;
  return smallest_of(padded(size) + unit - kAlignment);
}

Heap::Index Heap::smallest_of(uint64_t size) const {
  Index best = 0;
  for (Index node = state_.root; node != 0;) {
    const bool fits = range(node).size >= size;
    if (fits) best = node;
    node = fits ? extents_[node].left : extents_[node].right;
  }
  return best;
}

bool Heap::precedes(Index a, Index b) const {
  const Range& x = extents_[a].range;
  const Range& y = extents_[b].range;
  return std::tie(x.size, x.offset) < std::tie(y.size, y.offset);
}

Heap::Index Heap::link_after(Index before, Range range) {
  Index index = state_.spare;
  if (index != 0) {
    state_.spare = extents_[index].after;
  } else {
    index = ++state_.count;
  }
  Index& link = before != 0 ? extents_[before].after : state_.first;
  extents_[index] = {
      .range = range, .before = before, .after = link, .left = 0, .right = 0, .free = false};
  if (link != 0) extents_[link].before = index;
  link = index;
  return index;
}

void Heap::absorb_next(Index index) {
  Extent& extent = extents_[index];
  const Index next = extent.after;
  extent.range.size += range(next).size;
  extent.after = extents_[next].after;
  if (extent.after != 0) extents_[extent.after].before = index;
  extents_[next].after = state_.spare;
  state_.spare = next;
}

void Heap::insert(Index index) {
  Index* link = &state_.root;
  while (*link != 0 && priority(*link) > priority(index)) {
    link = precedes(index, *link) ? &extents_[*link].left : &extents_[*link].right;
  }
  // The subtree that the new node displaces is split into its two children.
  Index* smaller = &extents_[index].left;
  Index* larger = &extents_[index].right;
  for (Index node = *link; node != 0;) {
    const bool is_smaller = precedes(node, index);
    Index*& side = is_smaller ? smaller : larger;
    *side = node;
    side = is_smaller ? &extents_[node].right : &extents_[node].left;
    node = *side;
  }
  *smaller = *larger = 0;
  *link = index;
  extents_[index].free = true;
}

void Heap::erase(Index index) {
  Index* link = &state_.root;
  while (*link != index) {
    link = precedes(index, *link) ? &extents_[*link].left : &extents_[*link].right;
  }
  // Its two children are zipped into one subtree.
  Index smaller = extents_[index].left;
  Index larger = extents_[index].right;
  while (smaller != 0 && larger != 0) {
    const bool smaller_wins = priority(smaller) > priority(larger);
    Index& winner = smaller_wins ? smaller : larger;
    *link = winner;
    link = smaller_wins ? &extents_[winner].right : &extents_[winner].left;
    winner = *link;
  }
  *link = smaller != 0 ? smaller : larger;
  extents_[index].free = false;
}

void Heap::list_tree(Index node, std::vector<Index>& sorted) const {
  if (node == 0) return;
  const Extent& extent = extents_[node];
  invariant(extent.free, "the tree holds only free extents");
  invariant(std::max(priority(extent.left), priority(extent.right)) < priority(node),
            "a parent outranks its children");
  list_tree(extent.left, sorted);
  invariant(sorted.empty() || precedes(sorted.back(), node), "the tree is ordered");
  sorted.push_back(node);
  list_tree(extent.right, sorted);
}

uint64_t Heap::check_invariants(uint64_t size) const {
  uint64_t end = 0;
  uint64_t free = 0;
  uint64_t taken = 0;
  for (Index before = 0, index = state_.first; index != 0; index = extents_[index].after) {
    const Extent& extent = extents_[index];
    invariant(extent.before == before, "neighbours point at each other");
    invariant(extent.range.offset == end && extent.range.size > 0, "extents tile the heap");
    invariant(end % kAlignment == 0, "extents are aligned");
    invariant(!extent.free || before == 0 || !extents_[before].free, "free neighbours are merged");
    ++(extent.free ? free : taken);
    end = extent.range.end();
    before = index;
  }
  invariant(end == size, "extents cover the heap");
  std::vector<Index> sorted;
  list_tree(state_.root, sorted);
  invariant(sorted.size() == free, "every free extent is in the tree");
  return taken;
}

}  // namespace shmpool

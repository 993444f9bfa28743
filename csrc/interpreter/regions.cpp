#include "interpreter/regions.h"

#include "os/process_state.h"
#include "sweep/regions.h"

namespace shmpool {
namespace {

PyObjectArenaAllocator stock_region_allocator;

void* allocate_region(void* context, size_t size) {
  void* const start = stock_region_allocator.alloc(context, size);
  sweep::regions::note_allocated(start, size);
  return start;
}

void free_region(void* context, void* start, size_t size) {
  sweep::regions::note_freed(start, size);
  stock_region_allocator.free(context, start, size);
}

}  // namespace

const void* interpreter_address() { return reinterpret_cast<const void*>(&Py_GetVersion); }

// Only the interpreter's own allocator is known to unmap a region that it frees. A free-threaded
// build keeps its objects elsewhere, and has no GIL to hold its threads back.
void follow_regions() {
#ifndef Py_GIL_DISABLED
  PyObjectArenaAllocator found;
  PyObject_GetArenaAllocator(&found);
  if (!os::are_in_one_binary(reinterpret_cast<const void*>(found.free), interpreter_address())) {
    return;
  }
  stock_region_allocator = found;
  PyObjectArenaAllocator ours{.ctx = found.ctx, .alloc = allocate_region, .free = free_region};
  PyObject_SetArenaAllocator(&ours);
#endif
}

// A hook that has taken the place of ours may free a region without our knowing.
bool follows_regions() {
  PyObjectArenaAllocator found;
  PyObject_GetArenaAllocator(&found);
  return found.alloc == allocate_region && found.free == free_region;
}

}  // namespace shmpool

// Where a worker's large allocations come from: a loan in a collate, else the arena, else the
// library's own allocator, which is malloc. Torch's and NumPy's hooks both call this.
// Locking: any thread may call anything but start(), whose calls must not overlap. A fork takes the
// arena's lock, so call nothing here while holding another lock that a fork takes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "limits/headroom.h"
#include "worker_memory/arena.h"

namespace shmpool::worker_memory {

// Has this process's arena and malloc keep freed memory, at most `cache` bytes of it together.
// Returns false if malloc is left as the user has set it up. A forked child calls it again if it is
// a worker too. Throws std::system_error if there are no addresses for an arena; everything else
// then works without one.
bool start(const Headroom& headroom, std::optional<uint64_t> cache);
// In torch_hook.cpp. Returns the reason if the hook stays off. A second call changes nothing.
std::optional<std::string> hook_torch();

void end_batch() noexcept;
void give_back() noexcept;
// To be called about four times a second.
void release_idle(bool memory_is_short) noexcept;

// For the hooks. Null, 0 and false all mean that this is a matter for the library's allocator.
void* allocate(size_t size, Contents contents) noexcept;
size_t size_of(const void* data) noexcept;
bool release(void* data) noexcept;
// Copies the first `size` bytes of `data`, which came from allocate(), and releases it.
void move_out(void* data, void* destination, size_t size) noexcept;

}  // namespace shmpool::worker_memory

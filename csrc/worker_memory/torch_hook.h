// Makes torch take a worker's large tensors from worker_memory::allocate, through
// c10::SetCPUAllocator. The extension does not link libtorch, so this repeats the layout of two of
// its classes, and checks them against the loaded library before it relies on them.
// Locking: calls of hook_torch() must not overlap. The allocator has no state that changes.
#pragma once

#include <optional>
#include <string>

namespace shmpool::worker_memory {

// Returns the reason if the hook stays off. A second call changes nothing.
std::optional<std::string> hook_torch();

}  // namespace shmpool::worker_memory

// Copying bytes that another process is going to read.
// Locking: none.
#pragma once

#include <cstddef>

namespace shmpool {

// memcpy, except that a large copy goes past the cache, which saves reading the old bytes first.
void copy_bytes(std::byte* into, const std::byte* from, size_t size);

}  // namespace shmpool

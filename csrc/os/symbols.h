// What a library that is already loaded exports, so that it can be called without being linked.
// Locking: none of its own.
#pragma once

#include <cstdint>

namespace shmpool::os {

// Null if the library is not loaded or lacks the symbol.
void* find_symbol(const char* library, const char* name);
// The size of the exported object that contains `address`, or 0.
uint64_t symbol_size(const void* address);

}  // namespace shmpool::os

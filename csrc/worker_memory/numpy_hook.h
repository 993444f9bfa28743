// A NumPy memory handler that takes a worker's large arrays from worker_memory::allocate. It
// repeats version 1 of PyDataMem_Handler, so that the build needs no NumPy headers.
// Locking: calls of numpy_handler() must not overlap. The handler has no state that changes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace shmpool::worker_memory {

struct NumpyHandler {
  static constexpr uint8_t kVersion = 1;

  std::array<char, 127> name;
  uint8_t version;
  void* context;
  void* (*malloc)(void* context, size_t size);
  void* (*calloc)(void* context, size_t count, size_t item_size);
  void* (*realloc)(void* context, void* data, size_t size);
  void (*free)(void* context, void* data, size_t size);
};

// The process's one handler. What it declines goes to the `stock` of the first call.
NumpyHandler& numpy_handler(NumpyHandler& stock);

}  // namespace shmpool::worker_memory

#include "worker_memory/numpy_hook.h"

#include <algorithm>

#include "worker_memory/allocator.h"

namespace shmpool::worker_memory {
namespace {

const NumpyHandler& stock_in(void* context) { return *static_cast<NumpyHandler*>(context); }

void* array_malloc(void* context, size_t size) {
  const NumpyHandler& stock = stock_in(context);
  void* data = allocate(size, Contents::kAny);
  return data != nullptr ? data : stock.malloc(stock.context, size);
}

void* array_calloc(void* context, size_t count, size_t item_size) {
  const NumpyHandler& stock = stock_in(context);
  size_t size = 0;
  if (__builtin_mul_overflow(count, item_size, &size)) return nullptr;
  void* data = allocate(size, Contents::kZeros);
  return data != nullptr ? data : stock.calloc(stock.context, count, item_size);
}

// An array that is resized once is often resized again, which malloc does without copying. So it
// moves there for good.
void* array_realloc(void* context, void* data, size_t size) {
  const NumpyHandler& stock = stock_in(context);
  const size_t old_size = size_of(data);
  if (old_size == 0) return stock.realloc(stock.context, data, size);
  void* moved = stock.realloc(stock.context, nullptr, size);
  if (moved != nullptr) move_out(data, moved, std::min(size, old_size));
  return moved;
}

void array_free(void* context, void* data, size_t size) {
  const NumpyHandler& stock = stock_in(context);
  if (!release(data)) stock.free(stock.context, data, size);
}

}  // namespace

NumpyHandler& numpy_handler(NumpyHandler& stock) {
  static NumpyHandler handler{.name = {"shmpool"},
                              .version = NumpyHandler::kVersion,
                              .context = &stock,
                              .malloc = array_malloc,
                              .calloc = array_calloc,
                              .realloc = array_realloc,
                              .free = array_free};
  return handler;
}

}  // namespace shmpool::worker_memory

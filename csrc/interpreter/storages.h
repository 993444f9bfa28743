// Torch storages over blocks. One block is one storage in each process, and the storage's deleter
// owns the hold, so views, numpy() and autograd all keep it.
// Locking: the GIL.
#pragma once

#include "interpreter/torch.h"

namespace shmpool {

// One process's hold on a block, in a form whose end can be seen.
using Hold = std::shared_ptr<const Block>;

inline Hold hold_of(Block block) { return std::make_shared<const Block>(std::move(block)); }

// A Block as Python sees it: a buffer, which may be the one behind a storage.
class BlockObject {
 public:
  explicit BlockObject(Hold block) : block(std::move(block)) {}
  BlockObject(const BlockObject&) = delete;
  ~BlockObject();

  // The object behind this storage, or behind the storage at this address, if there is one.
  static BlockObject* behind(py::handle storage);
  static BlockObject* at(const std::byte* address);

  void stand_behind(py::handle storage);
  // None if the storage is being destroyed.
  [[nodiscard]] py::object storage() const;

  Hold block;

 private:
  py::object weak_storage_;
};

py::object to_python(Hold block);
// A flat tensor on a new storage that covers the block.
py::object tensor_on(const Hold& block, py::handle dtype);
// The block's storage, which is made if it has none.
py::object storage_on(const Hold& block);
// None if the pool's file or tables cannot take it.
py::object new_storage(Pool& pool, uint64_t size);
// Moves a private storage's bytes into the pool, in place, and returns what keeps its old bytes.
// That is null if the pool's file or tables cannot take it, so that torch's own way, with a file
// for each storage, may still work.
py::object move_into(Pool& pool, py::handle storage);
// The block behind a storage, which is shared on purpose from now on even if it was lent.
Hold keep_shared(py::handle storage);

}  // namespace shmpool

// Torch storages over blocks. One block is one storage in each process, and the storage's deleter
// owns the hold, so views, numpy() and autograd all keep it.
// Locking: the GIL.
#pragma once

#include "bindings/torch.h"

namespace shmpool {

// A Block as Python sees it: a buffer, which may be the one behind a storage.
class BlockObject {
 public:
  explicit BlockObject(Block block) : block(std::move(block)) {}
  BlockObject(const BlockObject&) = delete;
  ~BlockObject();

  // The object behind this storage, or behind the storage at this address, if there is one.
  static BlockObject* behind(py::handle storage);
  static BlockObject* at(const std::byte* address);

  void stand_behind(py::handle storage);
  // None if the storage is being destroyed.
  [[nodiscard]] py::object storage() const;

  Block block;
  // A worker made it for a batch, and has not shared it on purpose.
  bool for_one_batch = false;

 private:
  py::object weak_storage_;
};

py::object to_python(Block block);
// A flat tensor on a new storage that covers the block.
py::object tensor_on(const Block& block, py::handle dtype);
// The block's storage, which is made if it has none.
py::object storage_on(const Block& block);
// Moves a private storage's bytes into the pool, in place. Returns false if the pool's file or
// tables cannot take it, so that torch's own way, with a file for each storage, may still work.
bool move_into(Pool& pool, py::handle storage);

}  // namespace shmpool

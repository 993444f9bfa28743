#include "interpreter/storages.h"

#include <map>
#include <unordered_map>

#include "views/strided.h"
#include "worker_memory/collate_blocks.h"

namespace shmpool {
namespace {

// Nothing is kept on the storage objects: torch 2.5 lets the garbage collector empty the __dict__
// of a storage that is still in use. A weak reference keeps each key from being reused.
struct Registry {
  std::unordered_map<int64_t, BlockObject*> by_storage;
  std::unordered_map<const std::byte*, BlockObject*> by_address;
  py::handle free_weak_ref;
  // By the pid too, so that a fork leaves none behind.
  std::map<std::pair<int, int64_t>, std::thread::id> moving;
};

Registry& registry() {
  static auto* const registry = new Registry;
  return *registry;
}

template <typename Map>
BlockObject* look_up(const Map& map, typename Map::key_type key) {
  const auto found = map.find(key);
  return found == map.end() ? nullptr : found->second;
}

// A move lets other threads run, and one of them may want to move the same storage. So may a
// finalizer on the moving thread, which must not wait for itself.
class MoveGuard {
 public:
  explicit MoveGuard(py::handle storage)
      : key_(os::process_id(), as_int(Torch::get().cdata.of(storage))) {
    const auto self = std::this_thread::get_id();
    while (registry().moving.emplace(key_, self).first->second != self)
      without_gil([] { std::this_thread::sleep_for(std::chrono::milliseconds(1)); });
  }
  MoveGuard(const MoveGuard&) = delete;
  ~MoveGuard() { registry().moving.erase(key_); }

 private:
  std::pair<int, int64_t> key_;
};

Hold allocate_unless_bounded(Pool& pool, uint64_t size) try {
  return hold_of(pool.allocate(size, while_growing));
} catch (const Shortage& shortage) {
  const std::string_view limit = shortage.what();
  if (limit == "cgroup" || limit == "host" || limit == "file_system") throw;
  return {};
}

Hold copy_of(Pool& pool, py::handle storage) {
  const Torch& torch = Torch::get();
  if (torch.address(storage) == nullptr) return {};
  Hold block = allocate_unless_bounded(pool, torch.size(storage));
  if (!block) return {};
  const Strided whole{.offset = 0, .item_size = block->bytes().size(), .axes = {}};
  const std::byte* from = torch.address(storage);
  // Not Tensor.copy_, whose OpenMP hangs in a forked child once the parent has used it.
  while_copying(whole.item_size, [&] { whole.gather(from, block->bytes().data()); });
  return block;
}

}  // namespace

BlockObject::~BlockObject() {
  if (!weak_storage_) return;
  const int64_t key = PyLong_AsLongLong(weak_storage_.ptr());
  if (look_up(registry().by_storage, key) == this) registry().by_storage.erase(key);
  if (const std::byte* address = block->bytes().data(); at(address) == this) {
    registry().by_address.erase(address);
    collate_blocks::take_back(address);
  }
  Py_XDECREF(PyObject_CallOneArg(registry().free_weak_ref.ptr(), weak_storage_.ptr()));
}

BlockObject* BlockObject::behind(py::handle storage) {
  const Torch& torch = Torch::get();
  BlockObject* found = look_up(registry().by_storage, as_int(torch.cdata.of(storage)));
  // Only now, since asking a copy-on-write storage for its address would copy it.
  if (found == nullptr || torch.address(storage) != found->block->bytes().data()) return nullptr;
  return found;
}

BlockObject* BlockObject::at(const std::byte* address) {
  return look_up(registry().by_address, address);
}

void BlockObject::stand_behind(py::handle storage) {
  registry().free_weak_ref = Torch::get().free_weak_ref;
  weak_storage_ = Torch::get().weak_ref.call(storage);
  registry().by_storage[as_int(weak_storage_)] = this;
  registry().by_address[block->bytes().data()] = this;
}

py::object BlockObject::storage() const {
  py::object found = Torch::get().from_weak_ref(weak_storage_);
  if (!found.is_none() && behind(found) != this) return py::none();
  return found;
}

py::object to_python(Hold block) {
  return py::cast(std::make_unique<BlockObject>(std::move(block)));
}

py::object tensor_on(const Hold& block, py::handle dtype) {
  const Torch& torch = Torch::get();
  auto object = std::make_unique<BlockObject>(block);
  BlockObject& held = *object;
  py::object tensor = torch.from_buffer(py::cast(std::move(object)), dtype);
  held.stand_behind(torch.untyped_storage.call(tensor));
  return tensor;
}

py::object storage_on(const Hold& block) {
  if (const BlockObject* known = BlockObject::at(block->bytes().data())) {
    if (py::object storage = known->storage(); !storage.is_none()) return storage;
  }
  return Torch::get().untyped_storage.call(tensor_on(block, Torch::get().uint8));
}

py::object move_into(Pool& pool, py::handle storage) {
  const Torch& torch = Torch::get();
  const MoveGuard guard(storage);
  if (BlockObject::behind(storage) != nullptr) return py::none();
  Hold block = copy_of(pool, storage);
  if (!block) return {};
  auto object = std::make_unique<BlockObject>(std::move(block));
  BlockObject& held = *object;
  py::object donor =
      torch.untyped_storage.call(torch.from_buffer(py::cast(std::move(object)), torch.uint8));
  if (BlockObject::behind(storage) != nullptr) return py::none();  // a finalizer has moved it
  torch.swap_data_ptr.call(storage, donor);
  held.stand_behind(storage);
  return donor;
}

py::object new_storage(Pool& pool, uint64_t size) {
  const Hold block = allocate_unless_bounded(pool, size);
  return block ? storage_on(block) : py::none();
}

Hold keep_shared(py::handle storage) {
  const BlockObject* object = BlockObject::behind(storage);
  if (object == nullptr) return {};
  collate_blocks::take_back(object->block->bytes().data());
  return object->block;
}

}  // namespace shmpool

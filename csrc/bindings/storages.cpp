// Blocks and torch's storages, as Python sees them.
// Locking: the GIL.
#include "interpreter/storages.h"

#include "bindings/bindings.h"
#include "worker_memory/collate_blocks.h"

namespace shmpool {

void bind_storages(py::module_& module) {
  py::class_<BlockObject>(module, "Block", py::buffer_protocol())
      .def("make_private",
           [](const BlockObject& self) {
             // Without its file, a block could not be mapped anew at a fork.
             const bool can = self.block->pool()->file().intact();
             if (can) self.block->make_private();
             return can;
           })
      .def_buffer([](const BlockObject& self) {
        const auto bytes = self.block->bytes();
        return py::buffer_info(reinterpret_cast<uint8_t*>(bytes.data()), std::ssize(bytes));
      });

  module.def("describe_torch", [](const py::object& torch, const py::object& reduce,
                                  const py::object& kind_of_sharing, const py::type& shortage) {
    Torch::known = new Torch{.module = torch,
                             .reduce_as_torch_does = reduce,
                             .kind_of_sharing = kind_of_sharing,
                             .shortage_type = shortage};
  });
  module.def("lend_tensor", [](Pool& pool, uint64_t size, uint64_t spare, py::handle dtype) {
    std::optional<Block> block = collate_blocks::lend(pool, size, spare, while_growing);
    return block ? tensor_on(hold_of(std::move(*block)), dtype) : py::none();
  });
  module.def("block_of", [](py::handle storage) {
    const BlockObject* object = BlockObject::behind(storage);
    return object != nullptr ? to_python(object->block) : py::none();
  });
  module.def("keep_shared", [](py::handle storage) { return keep_shared(storage) != nullptr; });
  module.def("new_storage", &new_storage);
  module.def("move_into", [](Pool& pool, py::handle storage) {
    return move_into(pool, storage).ptr() != nullptr;
  });
}

}  // namespace shmpool

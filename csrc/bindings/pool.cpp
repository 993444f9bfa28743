// The pool as Python sees it. Owners and addresses cross as opaque bytes.
// Locking: calls keep the GIL, apart from those that can reserve or give back much memory.
#include "pool/pool.h"

#include "interpreter/storages.h"
#include "worker_memory/collate_blocks.h"

namespace shmpool {

using namespace py::literals;

void bind_pool(py::module_& module) {
  py::class_<Sizes>(module, "Sizes")
      .def(py::init<uint64_t, std::optional<uint64_t>, bool>(), "size"_a, "max_size"_a,
           "is_default"_a = false);
  py::class_<Stats>(module, "PoolStats")
      .def_readonly("reserved_bytes", &Stats::reserved_bytes)
      .def_readonly("used_bytes", &Stats::used_bytes)
      .def_readonly("peak_used_bytes", &Stats::peak_used_bytes)
      .def_readonly("live_blocks", &Stats::live_blocks)
      .def_readonly("allocations", &Stats::allocations);

  PoolClass pool(module, "Pool");
  pool.def_static(
          "create",
          [](const Headroom& headroom, const Sizes& sizes, bool for_batches,
             const std::optional<std::string>& directory, double idle_seconds) {
            const PoolOptions options{
                .purpose = for_batches ? Purpose::kBatches : Purpose::kSharing,
                .directory = directory,
                .idle_seconds = idle_seconds};
            std::shared_ptr<Pool> made;
            without_gil([&] { made = Pool::create(headroom, sizes, options); });
            return made;
          },
          "headroom"_a, "sizes"_a, "for_batches"_a, "directory"_a, "idle_seconds"_a)
      .def_static("attach",
                  [](const Headroom& headroom, int fd) {
                    os::File file = os::File::duplicate(fd);
                    const auto known = Pool::find(Layout::read(file).pool_id);
                    return known ? known : Pool::attach(headroom, std::move(file));
                  })
      .def_static("fetch",
                  [](const Headroom& headroom, std::string_view bytes) {
                    const auto address = from_bytes<PoolAddress>(bytes);
                    if (auto known = Pool::find(address.pool_id)) return known;
                    os::File file = os::File::of_process(address.pid, address.fd, true);
                    if (Layout::read(file).pool_id != address.pool_id) throw StaleHandle();
                    auto fetched = Pool::attach(headroom, std::move(file));
                    housekeeping::keep_attached(fetched);
                    return fetched;
                  })
      .def_static("all", &Pool::all)
      .def("keep_attached",
           [](Pool& self) { housekeeping::keep_attached(self.shared_from_this()); })
      .def("fileno", [](const Pool& self) { return self.file().fd(); })
      .def("is_open", [](const Pool& self) { return self.file().intact(); })
      .def("address", [](const Pool& self) { return to_bytes(PoolAddress::of(self)); });

  pool.def("allocate",
           [](Pool& self, uint64_t size) {
             return to_python(hold_of(self.allocate(size, while_growing)));
           })
      .def("resize",
           [](Pool& self, const Sizes& sizes) { without_gil([&] { self.resize(sizes); }); })
      .def("trim", [](Pool& self) { without_gil([&] { self.trim(); }); })
      .def("max_size", [](const Pool& self) { return self.header().max_size.load(); })
      .def("stats", &Pool::stats)
      .def("received_bytes", &Pool::received_bytes);

  pool.def("open_channel", [](Pool& self) { return to_python(hold_of(self.open_channel())); })
      .def("owner_of", [](Pool& self, const BlockObject& end) { return self.owner_of(*end.block); })
      .def("has_reader", &has_reader)
      .def("has_unread_messages", &Pool::has_unread_messages)
      .def("discard_messages", &Pool::discard_messages)
      .def("this_process", &Pool::this_process)
      .def("process_lives", &Pool::process_lives)
      .def("reserve_slot", [](Pool& self) {
        Pool::ProcessSlot slot = self.reserve_slot();
        return py::make_tuple(slot.lock.release(), slot.owner);
      });

  pool.def("begin_collate", [](Pool& self, uint64_t spare) {
    collate_blocks::begin(self.shared_from_this(), spare);
  });
  module.def("end_collate", &collate_blocks::end);
  bind_monitor(module, pool);
}

}  // namespace shmpool

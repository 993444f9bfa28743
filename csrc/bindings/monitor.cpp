// What processes show of themselves, as Python sees it.
// Locking: every call keeps the GIL.
#include "bindings/python.h"
#include "pool/snapshot.h"
#include "worker_memory/allocator.h"

namespace shmpool {
namespace {

// A member's entry in the header, which stays mapped for as long as the pool does.
void bind_workers(py::module_& module, PoolClass& pool) {
  py::class_<Member>(module, "Member")
      .def("note",
           [](Member& self, uint64_t activity, int64_t batch) {
             self.activity = activity;
             self.batch = batch;
             return self.since = os::now();
           })
      .def_property_readonly("slot", [](const Member& self) { return self.slot.load(); })
      .def_property_readonly("activity", [](const Member& self) { return self.activity.load(); })
      .def_property_readonly("batch", [](const Member& self) { return self.batch.load(); })
      .def_property(
          "answer", [](const Member& self) { return self.answer.load(); },
          [](Member& self, uint64_t answer) { self.answer = answer; });

  const auto find_worker = [](Pool& self, int pid) -> Member* {
    for (Slot slot = 0; slot < self.header().ledger.slots; ++slot) {
      Member& member = self.header().members[slot];
      if (member.pid == pid && self.header().ledger.serials[slot] != 0) return &member;
    }
    return nullptr;
  };
  const auto member_at = [](Pool& self, Slot slot) -> Member* {
    const bool lives = slot < kMaxProcesses && self.file().byte_is_locked(slot);
    return lives ? &self.header().members[slot] : nullptr;
  };
  const auto serve = [](Pool& self, std::string_view trainer, int worker_id) {
    const Slot slot = self.this_process().id;
    Member& member = self.header().members[slot];
    member.slot = slot;
    member.worker_id = worker_id;
    housekeeping::serve(self.shared_from_this(), from_bytes<Owner>(trainer), worker_memory::tend);
    return &member;
  };
  pool.def("member", find_worker, py::return_value_policy::reference_internal)
      .def("member_at", member_at, py::return_value_policy::reference_internal)
      .def("serve", serve, py::return_value_policy::reference_internal);
  module.def("start_housekeeping", &housekeeping::start);
}

void bind_snapshots(const py::module_& module) {
  py::class_<MemberSnapshot>(module, "MemberSnapshot")
      .def_readonly("pid", &MemberSnapshot::pid)
      .def_readonly("worker_id", &MemberSnapshot::worker_id)
      .def_readonly("is_creator", &MemberSnapshot::is_creator)
      .def_readonly("activity", &MemberSnapshot::activity)
      .def_readonly("since", &MemberSnapshot::since)
      .def_readonly("batch", &MemberSnapshot::batch)
      .def_readonly("held_bytes", &MemberSnapshot::held_bytes);
  py::class_<Snapshot>(module, "Snapshot")
      .def_static("take", &Snapshot::take)
      .def_readonly("for_batches", &Snapshot::for_batches)
      .def_readonly("max_size", &Snapshot::max_size)
      .def_readonly("reserved_bytes", &Snapshot::reserved_bytes)
      .def_readonly("used_bytes", &Snapshot::used_bytes)
      .def_readonly("peak_used_bytes", &Snapshot::peak_used_bytes)
      .def_readonly("members", &Snapshot::members);
}

}  // namespace

void bind_monitor(py::module_& module, PoolClass& pool) {
  bind_workers(module, pool);
  bind_snapshots(module);
}

}  // namespace shmpool

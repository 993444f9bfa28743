// What processes show of themselves, as Python sees it.
// Locking: every call keeps the GIL.
#include "interpreter/monitor.h"

#include "bindings/bindings.h"
#include "interpreter/sample_timer.h"
#include "pool/reading.h"
#include "worker_memory/allocator.h"

namespace shmpool {
namespace {

void do_workers_chores(bool memory_is_short) {
  answer_stack_request();
  worker_memory::release_idle(memory_is_short);
}

py::dict read_pool(int pid, int fd) {
  using namespace py::literals;
  const PoolReading pool = PoolReading::take(pid, fd);
  py::list members;
  for (const MemberReading& each : pool.members) {
    members.append(py::dict("pid"_a = each.pid, "worker_id"_a = each.worker_id,
                            "is_creator"_a = each.is_creator, "activity"_a = each.activity,
                            "since"_a = each.since, "batch"_a = each.batch,
                            "held_bytes"_a = each.held_bytes));
  }
  const auto most = pool.max_size == os::kUnlimited ? std::nullopt : std::optional(pool.max_size);
  return py::dict("purpose"_a = pool.for_batches ? "batch" : "sharing", "pid"_a = py::none(),
                  "reserved_bytes"_a = pool.reserved_bytes, "used_bytes"_a = pool.used_bytes,
                  "peak_used_bytes"_a = pool.peak_used_bytes, "max_size"_a = most,
                  "members"_a = members);
}

}  // namespace

void bind_monitor(py::module_& module, PoolClass& pool) {
  // A member's entry in the header stays mapped for as long as the pool does.
  const auto note = [](Member& self, uint64_t activity, int64_t batch) {
    self.position.store(-1, std::memory_order_relaxed);
    self.activity.store(activity, std::memory_order_relaxed);
    self.batch.store(batch, std::memory_order_relaxed);
    const uint64_t now = os::now();
    self.since.store(now, std::memory_order_relaxed);
    return now;
  };
  // A request that still waits for the GIL will do for this one too.
  const auto ask_for_stack = [](Member& self) {
    if (self.stack_request != StackRequest::kWaitsForGil) self.stack_request = StackRequest::kMade;
  };
  py::class_<SampleTimer>(module, "SampleTimer")
      .def(py::init())
      .def("end_batch", &SampleTimer::end_batch);
  py::class_<Member>(module, "Member")
      .def("note", note)
      .def("follow", &follow)
      .def("ask_for_stack", ask_for_stack)
      .def_property_readonly(
          "stack_request",
          [](const Member& self) { return static_cast<int>(self.stack_request.load()); })
      .def_property_readonly("slot", [](const Member& self) { return self.slot.load(); })
      .def_property_readonly("pid", [](const Member& self) { return self.pid.load(); })
      .def_property_readonly("activity", [](const Member& self) { return self.activity.load(); })
      .def_property_readonly("batch", [](const Member& self) { return self.batch.load(); })
      .def_property_readonly("position", [](const Member& self) { return self.position.load(); })
      .def_property(
          "answer", [](const Member& self) { return self.answer.load(); },
          [](Member& self, uint64_t answer) { self.answer = answer; });

  const auto member_at = [](Pool& self, Slot slot) -> Member* {
    const bool lives = slot < kMaxProcesses && self.file().byte_is_locked(slot);
    return lives ? &self.header().members[slot] : nullptr;
  };
  // A dead worker's entry stays as it was, until another process takes its slot.
  const auto worker_of = [](Pool& self, uint64_t loader, int worker_id) -> Member* {
    for (Member& member : self.header().members) {
      if (member.loader == loader && member.worker_id == worker_id) return &member;
    }
    return nullptr;
  };
  const auto serve = [](Pool& self, Owner trainer, uint64_t loader, int worker_id) {
    const Slot slot = self.this_process().id;
    Member& member = self.header().members[slot];
    member.slot = slot;
    member.worker_id = worker_id;
    member.batch = member.position = -1;
    member.loader = loader;
    housekeeping::serve(self.shared_from_this(), trainer, do_workers_chores);
    return &member;
  };
  pool.def("member_at", member_at, py::return_value_policy::reference_internal)
      .def("worker_of", worker_of, py::return_value_policy::reference_internal)
      .def("serve", serve, py::return_value_policy::reference_internal)
      .def("last_headroom", &housekeeping::last_headroom)
      .def_property(
          "need",
          [](const Pool& self) { return housekeeping::headroom_cache_of(self).need.load(); },
          [](Pool& self, uint64_t need) { housekeeping::headroom_cache_of(self).need = need; });
  module.def("start_housekeeping", &housekeeping::start);
  module.def("answer_stack_requests", &answer_stack_requests);
  module.def("ignore_stack_requests", &ignore_stack_requests);
  module.def("read_pool", &read_pool);
  pause_housekeeping_at_forks();
}

}  // namespace shmpool

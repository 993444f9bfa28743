#include "bindings/limits.h"

#include <pybind11/stl.h>

#include "limits/headroom.h"
#include "os/files.h"

namespace py = pybind11;
using namespace py::literals;
using namespace shmpool;

namespace {

std::optional<std::string> doubt_of(const MemoryLimit& room) {
  switch (room.doubt) {
    case Doubt::kKernelMemory:
      return "kernel_memory";
    case Doubt::kPageCache:
      return "page_cache";
    case Doubt::kZfsCache:
      return "zfs_cache";
    case Doubt::kNone:
      break;
  }
  return {};
}

}  // namespace

void bind_limits(py::module_& module) {
  py::class_<MemoryLimit>(module, "MemoryLimit")
      .def_readonly("limit", &MemoryLimit::limit)
      .def_readonly("available", &MemoryLimit::available)
      .def_readonly("source", &MemoryLimit::source)
      .def_readonly("throttles", &MemoryLimit::throttles)
      .def_property_readonly("doubt", &doubt_of)
      .def_readonly("doubtful", &MemoryLimit::doubtful);

  py::class_<Headroom>(module, "Headroom")
      .def(py::init<std::string, bool>(), "root"_a = "", "check"_a = true)
      .def("host", &Headroom::host)
      .def("cgroup", &Headroom::cgroup)
      .def("oom_kills", &Headroom::oom_kills)
      .def("spare", &Headroom::spare)
      .def("is_short", &Headroom::is_short)
      .def("reserved_file", [](const Headroom& headroom, uint64_t size) {
        return headroom.reserved_file(size).release();
      });

  module.def("can_reserve_in", &os::can_reserve_in);
}

// Memory limits, and the files that are reserved under them, as Python sees them.
// Locking: every call keeps the GIL.
#include "bindings/bindings.h"
#include "limits/headroom.h"
#include "limits/private_memory.h"
#include "os/files.h"

using namespace py::literals;
using namespace shmpool;

namespace {

std::optional<std::string> doubt_of(const MemoryLimit& room) {
  switch (room.doubt) {
    case MaybeReclaimable::kKernelMemory:
      return "kernel_memory";
    case MaybeReclaimable::kPageCache:
      return "page_cache";
    case MaybeReclaimable::kZfsCache:
      return "zfs_cache";
    case MaybeReclaimable::kNone:
      break;
  }
  return {};
}

void bind_sealed_files(py::module_& module) {
  module.def("sealable_memfd", &os::sealable_memfd);
  module.def("seal", &os::seal);
  module.def("is_sealed", &os::is_sealed);
  py::class_<os::PrivateMapping>(module, "PrivateMapping", py::buffer_protocol())
      .def(py::init([](int fd, uint64_t start, uint64_t size, bool writable, bool populate) {
             return std::make_unique<os::PrivateMapping>(
                 fd, start, size,
                 os::PrivateMapping::Options{.writable = writable, .populate = populate});
           }),
           "fd"_a, "start"_a, "size"_a, py::kw_only(), "writable"_a = false, "populate"_a = false)
      .def_buffer([](const os::PrivateMapping& mapping) {
        return py::buffer_info(reinterpret_cast<uint8_t*>(mapping.bytes().data()),
                               std::ssize(mapping.bytes()), !mapping.is_writable());
      });
}

}  // namespace

void shmpool::bind_limits(py::module_& module) {
  py::class_<MemoryLimit>(module, "MemoryLimit")
      .def_readonly("limit", &MemoryLimit::limit)
      .def_readonly("available", &MemoryLimit::available)
      .def_readonly("source", &MemoryLimit::source)
      .def_readonly("throttles", &MemoryLimit::throttles)
      .def_property_readonly("doubt", &doubt_of)
      .def_readonly("doubtful", &MemoryLimit::doubtful);

  py::class_<Headroom>(module, "Headroom")
      .def(py::init<std::string, bool, int>(), "root"_a = "", "check"_a = true, "pid"_a = 0)
      .def("host", &Headroom::host)
      .def("cgroup", &Headroom::cgroup)
      .def("tightest", &Headroom::tightest)
      .def("oom_kills", &Headroom::oom_kills)
      .def("require", &Headroom::require)
      .def("spare", &Headroom::spare)
      .def("is_short", &Headroom::is_short)
      .def("reserve",
           [](const Headroom& headroom, int fd, uint64_t offset, uint64_t size, uint64_t whole) {
             headroom.reserve(os::File::duplicate(fd), offset, size, whole);
           })
      .def("reserved_file", [](const Headroom& headroom, uint64_t size) {
        return headroom.reserved_file(size).release();
      });

  module.def("private_bytes", &private_bytes);
  py::class_<PrivateMemory>(module, "PrivateMemory")
      .def(py::init([] { return PrivateMemory("/proc/self", 1024); }))
      .def("advance", &PrivateMemory::advance)
      .def_property_readonly("bytes", &PrivateMemory::bytes);

  module.def("can_reserve_in", &os::can_reserve_in);
  bind_sealed_files(module);
}

// Memory limits, and the files that are reserved under them, as Python sees them.
// Locking: every call keeps the GIL.
#include "bindings/bindings.h"
#include "limits/headroom.h"
#include "os/pages.h"

using namespace py::literals;

void shmpool::bind_limits(py::module_& module) {
  py::class_<MemoryLimit>(module, "MemoryLimit")
      .def_readonly("limit", &MemoryLimit::limit)
      .def_readonly("available", &MemoryLimit::available)
      .def_readonly("source", &MemoryLimit::source)
      .def_readonly("throttles", &MemoryLimit::throttles)
      .def_readonly("doubt", &MemoryLimit::doubt)
      .def_readonly("doubtful", &MemoryLimit::doubtful);

  py::class_<Headroom>(module, "Headroom")
      .def(py::init([](std::string root, bool check, bool v1, std::vector<std::string> groups) {
        return Headroom(std::move(root), check, {.v1 = v1, .directories = std::move(groups)});
      }))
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
           });

  py::class_<os::PrivateMapping>(module, "PrivateMapping", py::buffer_protocol())
      .def(py::init<int, uint64_t, uint64_t, bool, bool>(), "fd"_a, "start"_a, "size"_a,
           py::kw_only(), "writable"_a = false, "populate"_a = false)
      .def_buffer([](const os::PrivateMapping& mapping) {
        return py::buffer_info(reinterpret_cast<uint8_t*>(mapping.bytes().data()),
                               std::ssize(mapping.bytes()), !mapping.is_writable);
      });

  module.def("memfd", [](const char* name) { return os::File::in_memory(name).release(); });
  module.def("read_text", [](const std::string& path) { return py::bytes(os::read_text(path)); });
  module.def("anonymous_bytes", &os::anonymous_bytes);
}

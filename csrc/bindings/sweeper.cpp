// The sweep and private memory as Python sees them.
// Locking: every call keeps the GIL, which is part of what makes a sweep safe.
#include "sweep/sweeper.h"

#include "bindings/bindings.h"
#include "interpreter/regions.h"
#include "limits/private_memory.h"

namespace shmpool {

void bind_sweeper(py::module_& module) {
  using sweep::SharedCopy;
  using sweep::Sweeper;
  follow_regions();
  module.def("follows_regions", &follows_regions);
  py::class_<SharedCopy, std::shared_ptr<SharedCopy>>(module, "SharedCopy")
      .def_static("for_workers", &SharedCopy::for_workers);
  py::class_<Sweeper>(module, "Sweeper")
      .def(py::init([](std::shared_ptr<SharedCopy> copy, const Headroom& headroom) {
        return std::make_unique<Sweeper>(std::move(copy), headroom, interpreter_address());
      }))
      .def("between_batches",
           [](Sweeper& self, uint64_t idle) -> std::optional<std::string> {
             if (!follows_regions()) return "another library has replaced Python's allocator";
             self.between_batches(idle);
             if (self.obstacle().empty()) return {};
             return self.obstacle();
           })
      .def_property_readonly("given_back", &Sweeper::given_back);

  module.def("private_bytes", &private_bytes);
  py::class_<PrivateMemory>(module, "PrivateMemory")
      .def(py::init([] { return PrivateMemory("/proc/self", 1024); }))
      .def("advance", &PrivateMemory::advance)
      .def_property_readonly("bytes", &PrivateMemory::bytes)
      .def_property_readonly("grown", &PrivateMemory::grown);
}

}  // namespace shmpool

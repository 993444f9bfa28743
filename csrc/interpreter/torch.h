// The parts of torch that the bindings call. They go through Python, so that the extension does
// not link libtorch and one build serves every release.
// Locking: the GIL.
#pragma once

#include <array>
#include <bit>

#include "interpreter/python.h"

namespace shmpool {

struct Torch {
  // Never destroyed, because storages die after static objects do. The package describes torch as
  // soon as both are imported, so that nothing is imported on a message's way.
  static inline const Torch* known = nullptr;
  static const Torch& get() {
    if (known == nullptr)
      throw std::runtime_error(
          "shmpool cannot receive a tensor in this process, because it does not fit this release "
          "of torch. Run `shmpool doctor` here.");
    return *known;
  }

  [[nodiscard]] std::byte* address(py::handle storage) const {
    return std::bit_cast<std::byte*>(as_int(data_ptr.call(storage)));
  }
  [[nodiscard]] uint64_t size(py::handle storage) const { return as_int(nbytes.call(storage)); }
  [[nodiscard]] py::object from_buffer(py::handle buffer, py::handle type) const {
    const std::array arguments{buffer.ptr(), type.ptr()};
    return checked(PyObject_Vectorcall(frombuffer.ptr(), arguments.data(), 1, dtype_keyword.ptr()));
  }

  py::object module;
  // From a storage to how torch's own reducer sends it, and to how torch shares it, if it does.
  py::object reduce_as_torch_does, kind_of_sharing;
  py::object shortage_type;  // what that reducer raises when memory is short
  py::object tensor_type = module.attr("Tensor");
  py::object storage_type = module.attr("UntypedStorage");
  py::object is_shared = module.attr("_C").attr("StorageBase").attr("is_shared");
  py::object free_weak_ref = storage_type.attr("_free_weak_ref");
  py::object from_weak_ref = storage_type.attr("_new_with_weak_ptr");
  py::object frombuffer = module.attr("frombuffer");
  py::object empty = module.attr("empty");
  py::object strided = module.attr("strided");
  py::object uint8 = module.attr("uint8");
  py::object cpu = module.attr("device")("cpu");
  py::object dtype_keyword = py::make_tuple("dtype");

  Name is_cpu{"is_cpu"}, layout{"layout"}, is_nested{"is_nested"}, is_quantized{"is_quantized"};
  Name requires_grad{"requires_grad"}, is_conj{"is_conj"}, is_neg{"is_neg"};
  Name dtype{"dtype"}, itemsize{"itemsize"}, shape{"shape"}, stride{"stride"};
  Name storage_offset{"storage_offset"}, untyped_storage{"untyped_storage"};
  Name as_strided{"as_strided_"}, set{"set_"};
  Name device{"device"}, data_ptr{"data_ptr"}, nbytes{"nbytes"}, resizable{"resizable"};
  Name cdata{"_cdata"}, weak_ref{"_weak_ref"}, swap_data_ptr{"_swap_data_ptr_"};
};

}  // namespace shmpool

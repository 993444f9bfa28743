// The pool as Python sees it. Calls keep the GIL, apart from the two that can reserve gigabytes:
// the rest are short, and a daemon thread that retakes the GIL during exit aborts the process.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <bit>
#include <cstring>
#include <string_view>
#include <system_error>

#include "bindings/limits.h"
#include "os/errors.h"
#include "pool/pool.h"
#include "worker_memory/spare.h"

namespace py = pybind11;
using namespace shmpool;

namespace {

py::bytes to_bytes(const Handle& handle) {
  return {reinterpret_cast<const char*>(&handle), sizeof handle};
}

Handle from_bytes(std::string_view bytes) {
  if (bytes.size() != sizeof(Handle)) throw StaleHandle();
  Handle handle{};
  std::memcpy(&handle, bytes.data(), sizeof handle);
  return handle;
}

void bind_errors(const py::module_& module) {
  py::register_exception<StaleHandle>(module, "StaleHandle", PyExc_RuntimeError);
  static const py::handle shortage =
      py::exception<Shortage>(module, "Shortage", PyExc_RuntimeError).release();
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const Shortage& error) {
      py::set_error(shortage, py::make_tuple(error.what(), error.bound, error.room));
    } catch (const std::system_error& error) {
      py::set_error(PyExc_OSError, py::make_tuple(error.code().value(), error.what()));
    }
  });
}

void bind_pool(const py::module_& module) {
  py::class_<Block>(module, "Block", py::buffer_protocol())
      .def("__len__", [](const Block& block) { return block.bytes().size(); })
      .def_property_readonly(
          "address",
          [](const Block& block) { return std::bit_cast<uintptr_t>(block.bytes().data()); })
      .def("make_private", &Block::make_private)
      .def_buffer([](const Block& block) {
        return py::buffer_info(reinterpret_cast<uint8_t*>(block.bytes().data()),
                               std::ssize(block.bytes()));
      });

  py::class_<Pool, std::shared_ptr<Pool>>(module, "Pool")
      .def_static(
          "create",
          [](const Headroom& headroom, uint64_t size, std::optional<uint64_t> max_size,
             const std::optional<std::string>& directory) {
            return Pool::create(headroom, {.size = size, .max_size = max_size}, directory);
          },
          py::call_guard<py::gil_scoped_release>())
      .def_static("attach", &Pool::attach)
      .def(
          "resize",
          [](Pool& pool, uint64_t size, std::optional<uint64_t> max_size) {
            pool.resize({.size = size, .max_size = max_size});
          },
          py::call_guard<py::gil_scoped_release>())
      .def("fileno", &Pool::fd)
      .def("allocate", &Pool::allocate)
      .def("copy",
           [](Pool& pool, uintptr_t address, uint64_t size) {
             Block block = pool.allocate(size);
             std::memcpy(block.bytes().data(), std::bit_cast<const void*>(address), size);
             return block;
           })
      .def("can_send", &Pool::can_send)
      .def("send", [](Pool& pool,
                      const std::vector<Block*>& blocks) { return to_bytes(pool.send(blocks)); })
      .def("receive",
           [](Pool& pool, std::string_view handle) { return pool.receive(from_bytes(handle)); })
      .def("trim", &Pool::trim)
      .def("stats", [](Pool& pool) { return std::bit_cast<std::array<uint64_t, 5>>(pool.stats()); })
      .def("received_bytes", &Pool::received_bytes);
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  bind_errors(module);
  bind_limits(module);
  bind_pool(module);
  module.def("intercept_malloc", &spare::intercept);
  module.def("keep_spare", [](uintptr_t address) { spare::keep(std::bit_cast<void*>(address)); });
  module.def("drop_spare", &spare::drop);
}

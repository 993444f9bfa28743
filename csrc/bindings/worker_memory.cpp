// A worker's memory as Python sees it, and the part of NumPy's hook that needs Python's API.
// Locking: every call keeps the GIL.
#include <string>
#include <system_error>
#include <vector>

#include "bindings/bindings.h"
#include "worker_memory/allocator.h"
#include "worker_memory/numpy_hook.h"

using namespace py::literals;
using namespace shmpool;
using namespace shmpool::worker_memory;

namespace {

// Places in NumPy's table of C functions, which stay the same throughout ABI versions 1 and 2.
enum NumpyApi : uint16_t {
  kAbiVersion = 0,
  kApiVersion = 211,
  kSetHandler = 304,
  kGetHandler = 305,
  kDefaultHandler = 306
};
constexpr unsigned kFirstApiWithHandlers = 15;  // NumPy 1.22

// The handler is a context variable, so this reaches the calling thread only. An array remembers
// the handler that made it, so any thread may free or resize any array.
std::optional<std::string> hook_numpy() {
  const auto version = py::module_::import("numpy").attr("__version__").cast<std::string>();
  const char* core =
      version.starts_with("1.") ? "numpy.core._multiarray_umath" : "numpy._core._multiarray_umath";
  void** api = py::capsule(py::module_::import(core).attr("_ARRAY_API")).get_pointer<void*>();
  const auto number = [&](NumpyApi at) { return reinterpret_cast<unsigned (*)()>(api[at])(); };
  if (number(kAbiVersion) >> 24U > 2 || number(kApiVersion) < kFirstApiWithHandlers) {
    return "shmpool knows the allocator hook of releases 1.22 to 2.x, and this is " + version;
  }
  auto& stock = *py::reinterpret_borrow<py::capsule>(*static_cast<PyObject**>(api[kDefaultHandler]))
                     .get_pointer<NumpyHandler>();
  if (stock.version != NumpyHandler::kVersion) {
    return "its memory handler has a layout that shmpool does not know";
  }
  const NumpyHandler* ours = &numpy_handler(stock);
  const auto* current = py::capsule(checked(reinterpret_cast<PyObject* (*)()>(api[kGetHandler])()))
                            .get_pointer<NumpyHandler>();
  if (current != &stock && current != ours) return "another library has replaced its allocator";
  const py::capsule handler(ours, "mem_handler");
  checked(reinterpret_cast<PyObject* (*)(PyObject*)>(api[kSetHandler])(handler.ptr()));
  return {};
}

std::vector<std::string> start_worker_memory(const Headroom& headroom,
                                             std::optional<uint64_t> cache) {
  std::vector<std::string> notes;
  const auto note = [&](const std::string& what, const std::optional<std::string>& reason) {
    if (reason) notes.push_back("Workers do not reuse " + what + ": " + *reason + ".");
  };
  try {
    if (!start(headroom, cache)) {
      note("malloc's memory", "the program has its own allocator, or its own settings for malloc");
    }
  } catch (const std::system_error& error) {
    note("memory", error.what());
  }
  note("torch's memory", hook_torch());
  try {
    note("NumPy's memory", hook_numpy());
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    note("NumPy's memory",
         "its C API is out of reach (" + std::string(py::str(error.value())) + ")");
  }
  return notes;
}

}  // namespace

void shmpool::bind_worker_memory(py::module_& module) {
  module.def("start_worker_memory", &start_worker_memory, "headroom"_a, "cache"_a);
  module.def("end_batch", &end_batch);
  module.def("give_back_arena", &give_back);
}

// The extension module, its exceptions and its descriptors.
// Locking: the GIL.
#include <system_error>

#include "bindings/bindings.h"

using namespace shmpool;

namespace {

// From a shortage's limit, bound, room and request to the exception that the program is to get.
py::handle word_shortage;

}  // namespace

PYBIND11_MODULE(_core, module) {
  py::register_exception<StaleHandle>(module, "StaleHandle", PyExc_RuntimeError);
  py::register_exception<ForeignFile>(module, "ForeignFile", PyExc_RuntimeError);
  module.def("word_shortages_with", [](py::object word) { word_shortage = word.release(); });
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const Shortage& error) {
      const py::object raised = word_shortage(error.what(), error.bound, error.room, error.request);
      py::set_error(py::type::handle_of(raised), raised);
    } catch (const std::system_error& error) {
      // The text may hold a path, which need not be UTF-8.
      const auto text = py::reinterpret_steal<py::str>(PyUnicode_DecodeFSDefault(error.what()));
      py::set_error(PyExc_OSError, py::make_tuple(error.code().value(), text));
    }
  });

  py::class_<os::File>(module, "File").def(py::init(&os::File::adopt)).def("fileno", &os::File::fd);
  module.def("is_full", &os::is_full);
  module.def("has_peer", &os::has_peer);
  module.def("is_open_to_its_user", &os::is_open_to_its_user);
  bind_limits(module);
  bind_storages(module);
  bind_pool(module);
  bind_codec(module);
  bind_worker_memory(module);
}

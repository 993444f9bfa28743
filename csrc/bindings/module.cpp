// The extension module, its exceptions and its descriptors.
// Locking: the GIL.
#include <system_error>

#include "bindings/python.h"

using namespace shmpool;

namespace {

void bind_errors(const py::module_& module) {
  py::register_exception<StaleHandle>(module, "StaleHandle", PyExc_RuntimeError);
  py::register_exception<ForeignFile>(module, "ForeignFile", PyExc_RuntimeError);
  static const py::handle shortage =
      py::exception<Shortage>(module, "Shortage", PyExc_RuntimeError).release();
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const Shortage& error) {
      const py::object raised = shortage(error.what());
      raised.attr("limit") = error.what();
      raised.attr("bound") = error.bound;
      raised.attr("room") = error.room;
      raised.attr("request") = error.request;
      py::set_error(shortage, raised);
    } catch (const std::system_error& error) {
      // The text may hold a path, which need not be UTF-8.
      const auto text = py::reinterpret_steal<py::str>(PyUnicode_DecodeFSDefault(error.what()));
      py::set_error(PyExc_OSError, py::make_tuple(error.code().value(), text));
    }
  });
}

// In one call, because a Ctrl-C between two Python statements would leave the queue's lock taken.
bool write_under_lock(const py::object& lock, int fd, std::string_view packet) {
  if (!lock.attr("acquire")(false).cast<bool>()) return false;
  const bool written = os::write_at_once(fd, packet);
  lock.attr("release")();
  return written;
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  bind_errors(module);
  py::class_<os::File>(module, "File").def(py::init(&os::File::adopt)).def("fileno", &os::File::fd);
  module.def("write_at_once", &write_under_lock);
  bind_limits(module);
  bind_storages(module);
  bind_pool(module);
  bind_packer(module);
  bind_unpacker(module);
  bind_worker_memory(module);
}

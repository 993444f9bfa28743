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

bool take(const py::object& lock) {
  static const Name acquire("acquire");
  return is_true(acquire.call(lock, py::handle(Py_False)));
}

void give(const py::object& lock) {
  static const Name release("release");
  release.call(lock);
}

// What a queue's put and its feeder do together, if none of it has to wait. `tasks` may be None. It
// is one call, because a Ctrl-C between two Python statements would leave a slot or the lock taken.
bool put_at_once(const py::object& slots, const py::object& lock, const py::object& tasks, int fd,
                 std::string_view packet) {
  if (!take(slots)) return false;
  bool written = false;
  if (take(lock)) {
    if (!tasks.is_none()) give(tasks);
    written = os::write_at_once(fd, packet);
    if (!tasks.is_none() && !written) take(tasks);
    give(lock);
  }
  if (!written) give(slots);
  return written;
}

// Waits until a queue has a free slot, and leaves it free.
bool wait_for_slot(const py::object& slots, const py::object& block, const py::object& timeout) {
  const bool found = is_true(slots.attr("acquire")(block, timeout));
  if (found) give(slots);
  return found;
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  bind_errors(module);
  py::class_<os::File>(module, "File").def(py::init(&os::File::adopt)).def("fileno", &os::File::fd);
  module.def("put_at_once", &put_at_once);
  module.def("wait_for_slot", &wait_for_slot);
  module.def("has_peer", &os::has_peer);
  module.def("is_open_to_its_user", &os::is_open_to_its_user);
  bind_limits(module);
  bind_storages(module);
  bind_pool(module);
  bind_types(module);
  bind_arrays(module);
  bind_survey(module);
  bind_packer(module);
  bind_pickler(module);
  bind_unpacker(module);
  bind_worker_memory(module);
}

#include "interpreter/queues.h"

namespace shmpool {
namespace {

bool take(const py::object& lock) {
  static const Name acquire("acquire");
  return is_true(acquire.call(lock, py::handle(Py_False)));
}

void give(const py::object& lock) {
  static const Name release("release");
  release.call(lock);
}

}  // namespace

bool put_at_once(const py::object& capacity, const py::object& lock, const py::object& tasks,
                 int fd, std::string_view packet) {
  if (!take(capacity)) return false;
  bool written = false;
  if (take(lock)) {
    if (!tasks.is_none()) give(tasks);
    written = os::write_at_once(fd, packet);
    if (!tasks.is_none() && !written) take(tasks);
    give(lock);
  }
  if (!written) give(capacity);
  return written;
}

bool wait_until_not_full(const py::object& capacity, const py::object& block,
                         const py::object& timeout) {
  const bool found = is_true(capacity.attr("acquire")(block, timeout));
  if (found) give(capacity);
  return found;
}

}  // namespace shmpool

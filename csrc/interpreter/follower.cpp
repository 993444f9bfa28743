// An iterator over a list that shows in a member's entry how far it has got, and times each step.
// A step through pybind11 or Python would cost as much as reading a small sample.
// Locking: the GIL.
#include "interpreter/monitor.h"
#include "interpreter/sample_timer.h"

namespace shmpool {
namespace {

struct Follower {
  py::object member_object, timer_object;
  Member& member = member_object.cast<Member&>();
  SampleTimer& timer = timer_object.cast<SampleTimer&>();
  int64_t position = 0;  // of the next item
};

// The follower's own capsule stands after the last item.
PyObject* step_to(PyObject* capsule, PyObject* item) {
  auto& self = *static_cast<Follower*>(PyCapsule_GetPointer(capsule, nullptr));
  self.timer.step(self.position);
  self.member.position.store(item == capsule ? -1 : self.position++, std::memory_order_relaxed);
  if (item != capsule) return Py_NewRef(item);
  PyErr_SetNone(PyExc_StopIteration);
  return nullptr;
}

}  // namespace

py::object follow(py::object member, py::object timer, const py::list& source) {
  const py::capsule follower(
      new Follower{.member_object = std::move(member), .timer_object = std::move(timer)},
      [](void* made) { delete static_cast<Follower*>(made); });
  py::list items = checked(PyList_GetSlice(source.ptr(), 0, PY_SSIZE_T_MAX));
  items.append(follower);
  return py::handle(&PyMap_Type.ob_base.ob_base)(bare_method<step_to>(follower), items);
}

}  // namespace shmpool

#include "interpreter/follower.h"

#include "interpreter/sample_timer.h"

namespace shmpool {
namespace {

struct Follower {
  PyObject base;
  PyObject* source;
  PyObject* owner;  // keeps the member mapped
  Member* member;
  PyObject* timer_owner;
  SampleTimer* timer;
  int64_t position;  // of the next item; -1 after the last

  static PyObject* next(PyObject* object) {
    auto& self = *reinterpret_cast<Follower*>(object);
    const int64_t position = self.position;
    if (position < 0) return nullptr;
    self.timer->step(position);
    const bool has_more = position < PyList_GET_SIZE(self.source);
    self.member->position.store(has_more ? position : -1, std::memory_order_relaxed);
    self.position = has_more ? position + 1 : -1;
    return has_more ? Py_NewRef(PyList_GET_ITEM(self.source, position)) : nullptr;
  }

  static void destroy(PyObject* object) {
    const auto& self = *reinterpret_cast<Follower*>(object);
    PyTypeObject* const type = Py_TYPE(object);
    Py_DECREF(self.source);
    Py_DECREF(self.owner);
    Py_DECREF(self.timer_owner);
    type->tp_free(object);
    Py_DECREF(type);
  }

  static PyTypeObject* make_type() {
    std::array<PyType_Slot, 4> slots{
        {{.slot = Py_tp_iter, .pfunc = reinterpret_cast<void*>(PyObject_SelfIter)},
         {.slot = Py_tp_iternext, .pfunc = reinterpret_cast<void*>(next)},
         {.slot = Py_tp_dealloc, .pfunc = reinterpret_cast<void*>(destroy)},
         {}}};
    PyType_Spec spec{.name = "shmpool._base._core.Follower",
                     .basicsize = sizeof(Follower),
                     .itemsize = 0,
                     .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                     .slots = slots.data()};
    PyObject* const type = PyType_FromSpec(&spec);
    if (type == nullptr) throw py::error_already_set();
    return reinterpret_cast<PyTypeObject*>(type);
  }
};

}  // namespace

py::object follow(py::object member, py::object timer, py::list source) {
  static PyTypeObject* type =
      nullptr;  // the GIL guards it, and a static's own guard could deadlock
  if (type == nullptr) type = Follower::make_type();
  auto& entry = member.cast<Member&>();
  auto& sample_timer = timer.cast<SampleTimer&>();
  auto* const follower = PyObject_New(Follower, type);
  if (follower == nullptr) throw py::error_already_set();
  follower->source = source.release().ptr();
  follower->owner = member.release().ptr();
  follower->member = &entry;
  follower->timer_owner = timer.release().ptr();
  follower->timer = &sample_timer;
  follower->position = 0;
  return py::reinterpret_steal<py::object>(&follower->base);
}

}  // namespace shmpool

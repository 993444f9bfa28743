// Keeping the housekeeping thread out of the way of os.fork(). Python 3.12 and later count the
// process's threads there, and warn if there are two.
// Locking: the GIL, which is released while the thread ends.
#include <utility>

#include "interpreter/monitor.h"

namespace shmpool {
namespace {

struct Fork {
  housekeeping::Pause pause;
  py::object caller = py::reinterpret_borrow<py::object>(
      reinterpret_cast<PyObject*>(PyEval_GetFrame()));  // the frame that called os.fork()
};

thread_local Fork* current_fork = nullptr;

// Some releases count the threads only after the other fork hooks, which may be Python functions.
bool is_inside(const Fork& fork) {
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (frame) {
    PyFrameObject* const back = PyFrame_GetBack(reinterpret_cast<PyFrameObject*>(frame.ptr()));
    frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(back));
    if (frame && frame.is(fork.caller)) return true;
  }
  return false;
}

// The interpreter calls this on the main thread, between two instructions.
int end_fork(void* pending) {
  const auto* const fork = static_cast<Fork*>(pending);
  if (!is_inside(*fork) || Py_AddPendingCall(end_fork, pending) != 0) delete fork;
  return 0;
}

void before_fork() {
  current_fork = new Fork;
  const housekeeping::Pause& pause = current_fork->pause;
  if (pause.is_pending()) without_gil([&] { pause.wait(); });
}

void after_fork_in_parent() {
  Fork* const fork = std::exchange(current_fork, nullptr);
  // Where another thread forks, the program has two threads of its own, and nothing is gained.
  const bool is_main = os::thread_id() == os::process_id();
  if (fork != nullptr && (!is_main || Py_AddPendingCall(end_fork, fork) != 0)) delete fork;
}

void after_fork_in_child() { delete std::exchange(current_fork, nullptr); }

}  // namespace

void pause_housekeeping_at_forks() {
  using namespace py::literals;
  py::module_::import("os").attr("register_at_fork")(
      "before"_a = py::cpp_function(before_fork),
      "after_in_parent"_a = py::cpp_function(after_fork_in_parent),
      "after_in_child"_a = py::cpp_function(after_fork_in_child));
}

}  // namespace shmpool

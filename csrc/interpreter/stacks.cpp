// A worker's answer to a request for its Python stack. A signal would interrupt the dataset's
// system calls, and its handler would read other threads' frames while they change. So a thread is
// started for the purpose, and takes the GIL as any other does.
// Locking: the GIL. The thread runs no bytecode and no collection, so it keeps the GIL throughout,
// and no finalizer of the program's runs on it.
#include <algorithm>
#include <atomic>
#include <string>

#include "interpreter/monitor.h"

namespace shmpool {
namespace {

struct StackFile {
  std::shared_ptr<Pool> pool;  // keeps the member mapped
  Member* member;
  os::File file;
  uint64_t offset, size;
  unsigned long worker_thread;
};

// Never destroyed, since a thread may still be waiting for the GIL when the process exits.
std::atomic<StackFile*> the_stack_file;

// In the form that faulthandler gives the stack of a crash.
std::string frames_from(py::handle innermost) {
  constexpr int kDeepest = 100;
  std::string text;
  auto frame = py::reinterpret_borrow<py::object>(innermost);
  for (int depth = 0; !frame.is_none() && depth < kDeepest; ++depth, frame = frame.attr("f_back")) {
    const py::object code = frame.attr("f_code");
    const py::str line =
        py::str("  File \"{}\", line {} in {}\n")
            .format(code.attr("co_filename"), frame.attr("f_lineno"), code.attr("co_name"));
    text += line.attr("encode")("utf-8", "backslashreplace").cast<std::string>();
  }
  return text;
}

std::string all_stacks(unsigned long worker_thread) try {
  PyObject* const current_frames = PySys_GetObject("_current_frames");
  if (current_frames == nullptr) return "";
  std::string text;
  for (const auto [thread, frame] : py::dict(py::handle(current_frames)())) {
    if (thread.cast<unsigned long>() == worker_thread) {
      text.insert(0, "Current thread (most recent call first):\n" + frames_from(frame) + "\n");
    } else {
      text += "Thread (most recent call first):\n" + frames_from(frame) + "\n";
    }
  }
  return text;
} catch (const std::exception&) {
  return "";
}

// If the interpreter exits meanwhile, it ends this thread inside PyGILState_Ensure.
void* write_stacks(void* /*unused*/) {
  const StackFile* const target = the_stack_file;
  if (target == nullptr || Py_IsInitialized() == 0) return nullptr;
  const PyGILState_STATE gil = PyGILState_Ensure();
  const bool was_collecting = PyGC_Disable() != 0;
  std::string text = all_stacks(target->worker_thread);
  if (was_collecting) PyGC_Enable();
  PyGILState_Release(gil);
  text.resize(std::min<size_t>(text.size(), target->size - 1));
  target->file.write_at(target->offset, text + '\0');
  target->member->stack_request = StackRequest::kAnswered;
  return nullptr;
}

}  // namespace

void answer_stack_request() {
  const StackFile* const target = the_stack_file;
  if (target == nullptr || target->member->pid != os::process_id()) return;
  auto& request = target->member->stack_request;
  StackRequest made = StackRequest::kMade;
  if (request.compare_exchange_strong(made, StackRequest::kWaitsForGil) &&
      !os::start_thread(write_stacks)) {
    request = StackRequest::kNone;
  }
}

void answer_stack_requests(Pool& pool, Member& member, int fd, uint64_t offset, uint64_t size) {
  the_stack_file = new StackFile{.pool = pool.shared_from_this(),
                                 .member = &member,
                                 .file = os::File::duplicate(fd),
                                 .offset = offset,
                                 .size = size,
                                 .worker_thread = PyThread_get_thread_ident()};
}

void ignore_stack_requests() { the_stack_file = nullptr; }

}  // namespace shmpool

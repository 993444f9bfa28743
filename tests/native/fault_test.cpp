// Every system call fails in turn. The linker sends the pool's calls through the wrappers here.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <list>
#include <set>

#include "support.h"

namespace {

struct Fault {
  int countdown = -1;  // calls until the one that fails
  int error = 0;
  bool no_optional_calls = false;
  std::set<std::string> hit;
} fault;

bool fails(const char* name, bool optional) {
  if (optional && fault.no_optional_calls) {
    errno = fault.error;
    return true;
  }
  if (fault.countdown < 0) return false;
  if (--fault.countdown >= 0) return false;
  fault.hit.insert(name);
  errno = fault.error;
  return true;
}

// Pipes and the like belong to the test, not to the pool.
template <typename Action>
void without_faults(Action action) {
  const int countdown = std::exchange(fault.countdown, -1);
  action();
  fault.countdown = countdown;
}

// Runs each step of a pool's life, and repeats one that fails. Returns how many did.
int live_through_faults(const std::optional<std::string>& directory) {
  int failures = 0;
  const auto step = [&](const std::function<void()>& action) {
    try {
      action();
      return;
    } catch (const Shortage&) {
      CHECK(fault.error == ENOSPC || fault.error == ENOMEM);
    } catch (const std::system_error& error) {
      CHECK(error.code().value() == fault.error);
      CHECK(std::string(error.what()).starts_with("shmpool could not "));
    }
    ++failures;
    action();
  };
  std::shared_ptr<Pool> pool;
  std::shared_ptr<Pool> other;
  std::list<Filled> held;
  Handle handle{};
  step([&] { pool = Pool::create(Headroom(), {.size = kMiB, .max_size = {}}, directory); });
  step([&] { other = Pool::attach(Headroom(), pool->fd()); });
  step([&] { held.push_back(Filled::allocate(*pool, 3 * kMiB, 1)); });
  step([&] { handle = send(*pool, held.back().block); });
  step([&] {
    while (held.size() <= kChunkBlocks) held.push_back(Filled::allocate(*pool, 8, held.size()));
  });
  step([&] { held.emplace_back(std::move(other->receive(handle).at(0)), 1); });
  step([&] { pool->resize({.size = 5 * kMiB, .max_size = {}}); });
  step([&] { Filled::allocate(*other, 3 * kMiB, 2); });
  step([&] { pool->trim(); });
  step([&] { CHECK(Headroom().reserved_file(100).fd() >= 0); });

  std::array<int, 2> ends{};
  CHECK(pipe(ends.data()) == 0);
  const pid_t child = in_child([&] {
    fault.countdown = -1;
    close(ends[1]);
    char byte = 0;
    CHECK(read(ends[0], &byte, 1) == 0);
    for (const Filled& filled : held) CHECK(filled.intact());
  });
  without_faults([&] {
    for (const Filled& filled : held) CHECK(filled.intact());
    held.clear();
    Filled::allocate(*pool, 4 * kMiB, 3);
    for (const int end : ends) close(end);
    CHECK(succeeded(child));
    pool->check_invariants();
  });
  return failures;
}

// Returns how many of the runs met an error.
int fail_each_call(int error, const std::optional<std::string>& directory) {
  int failures = 0;
  fault.error = error;
  for (int call = 0; fault.countdown < 0; ++call) {
    fault.countdown = call;
    failures += live_through_faults(directory);
  }
  fault.countdown = -1;
  return failures;
}

}  // namespace

// NOLINTBEGIN: the linker dictates these names.
#define WRAP(Result, name, parameters, arguments, optional)                 \
  extern "C" Result __real_##name parameters;                               \
  extern "C" Result __wrap_##name parameters {                              \
    return fails(#name, optional) ? (Result)(-1) : __real_##name arguments; \
  }
// clang-format off
WRAP(int, memfd_create, (const char* a, unsigned b), (a, b), false)
WRAP(int, mkostemp, (char* a, int b), (a, b), false)
WRAP(int, unlink, (const char* a), (a), false)
WRAP(int, open, (const char* a, int b, mode_t c), (a, b, c), false)
WRAP(int, fcntl, (int a, int b, void* c), (a, b, c), false)
WRAP(ssize_t, read, (int a, void* b, size_t c), (a, b, c), false)
WRAP(ssize_t, pread, (int a, void* b, size_t c, off_t d), (a, b, c, d), false)
WRAP(int, fallocate, (int a, int mode, off_t c, off_t d), (a, mode, c, d), mode != 0)
WRAP(void*, mmap, (void* a, size_t b, int c, int d, int e, off_t f), (a, b, c, d, e, f), false)
WRAP(void*, mremap, (void* a, size_t b, size_t c, int d, void* e), (a, b, c, d, e), false)
WRAP(int, mprotect, (void* a, size_t b, int c), (a, b, c), false)
WRAP(int, madvise, (void* a, size_t b, int c), (a, b, c), true)
WRAP(int, getrlimit, (int a, rlimit* b), (a, b), false)
// clang-format on
// NOLINTEND

TEST(each_call_failing_for_want_of_space_gives_an_error_and_a_working_pool) {
  // The test runs in a directory of its own.
  CHECK(fail_each_call(ENOSPC, std::filesystem::current_path()) > 0);
  CHECK(fault.hit.size() == 12);
}

TEST(each_call_failing_for_want_of_memory_gives_an_error_and_a_working_pool) {
  CHECK(fail_each_call(ENOMEM, {}) > 0);
}

TEST(each_call_failing_for_want_of_descriptors_gives_an_error_and_a_working_pool) {
  CHECK(fail_each_call(EMFILE, {}) > 0);
}

TEST(each_interrupted_call_is_repeated) {
  CHECK(fail_each_call(EINTR, {}) == 2);  // the two of mmap, which no real signal interrupts
}

TEST(each_call_failing_around_a_private_block_lets_no_write_cross_and_shows_no_stale_page) {
  fault.error = ENOMEM;
  int children_ended = 0;
  for (int call = 0, left = -1; left < 0; ++call) {
    const auto pool = new_pool(kMiB);
    std::optional<Filled> filled = Filled::allocate(*pool, kMiB, 1);
    filled->block.make_private();
    fault.countdown = call;
    const pid_t child = in_child([&] { std::ranges::fill(filled->block.bytes(), std::byte{}); });
    children_ended += succeeded(child) ? 0 : 1;
    CHECK(filled->intact());
    std::ranges::fill(filled->block.bytes(), std::byte{});
    filled.reset();
    left = std::exchange(fault.countdown, -1);
    CHECK(arrives_intact(*pool, kMiB));
  }
  CHECK(children_ended == 2 && fault.hit.contains("mremap"));
}

TEST(pool_works_without_the_optional_calls) {
  fault.no_optional_calls = true;
  for (const int error : {ENOTSUP, EINVAL}) {
    fault.error = error;
    CHECK(live_through_faults({}) == 0);
  }
}

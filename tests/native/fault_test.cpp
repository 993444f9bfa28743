// Every system call fails in turn. The linker sends the pool's calls through the wrappers here.
#include <fcntl.h>
#include <sys/resource.h>

#include <algorithm>
#include <cerrno>
#include <list>
#include <set>

#include "os/pages.h"
#include "pool/reading.h"
#include "support.h"

namespace {

struct Fault {
  int countdown = -1;  // calls until the one that fails
  int period = 0;      // if it is set, the countdown starts again from here
  int error = 0;
  bool no_optional_calls = false;
  std::set<std::string> only;  // the calls that count, or all if it is empty
  std::set<std::string> hit;
} fault;

std::optional<int> slow_huge_pages;  // how many were asked for, on a made-up host that is slow

bool fails(const char* name, bool optional) {
  if (optional && fault.no_optional_calls) {
    errno = fault.error;
    return true;
  }
  if (fault.countdown < 0 || (!fault.only.empty() && !fault.only.contains(name))) return false;
  if (--fault.countdown >= 0) return false;
  if (fault.period > 0) fault.countdown = fault.period;
  fault.hit.insert(name);
  errno = fault.error;
  return true;
}

// Pipes and the like belong to the test, not to the pool.
void without_faults(const std::function<void()>& action) {
  const int countdown = std::exchange(fault.countdown, -1);
  action();
  fault.countdown = countdown;
}

// Runs `action`, and once more if it fails. Returns whether it did.
bool needs_repeating(const std::function<void()>& action) {
  try {
    action();
    return false;
  } catch (const Shortage&) {
    CHECK(fault.error == ENOSPC || fault.error == ENOMEM);
  } catch (const std::system_error& error) {
    // A descriptor that cannot be examined is taken for closed.
    const int code = error.code().value();
    CHECK(code == fault.error || (code == EBADF && fault.hit.contains("fstat")));
    CHECK(std::string(error.what()).starts_with("shmpool could not "));
  }
  action();
  return true;
}

// Runs each step of a pool's life, and repeats one that fails. Returns how many did.
int live_through_faults(const std::optional<std::string>& directory) {
  int failures = 0;
  const auto step = [&](const std::function<void()>& action) {
    failures += needs_repeating(action) ? 1 : 0;
  };
  // The memory check makes the same few calls again and again, so only one step has it.
  std::optional<Headroom> host;
  std::optional<Headroom> unchecked;
  without_faults([&] {
    host = made_up_host(32768 * kMiB);
    unchecked.emplace(".", false);
  });
  std::shared_ptr<Pool> pool;
  std::shared_ptr<Pool> other;
  std::optional<Pool::ProcessSlot> slot;
  std::list<Filled> held;
  Handle handle{};
  const PoolOptions options{.directory = directory, .idle_seconds = 0};
  step([&] { pool = Pool::create(*unchecked, {.size = kMiB / 8, .max_size = {}}, options); });
  const int fd = pool->file().number();
  step([&] { other = Pool::attach(*unchecked, os::File::of_process(getpid(), fd, true)); });
  step([&] { CHECK(os::File::duplicate(fd).number() > fd); });
  step([&] { held.push_back(Filled::allocate(*pool, 2 * kMiB, 1)); });
  step([&] { slot = pool->reserve_slot(); });
  step([&] { handle = send(held.back().block, slot->owner); });
  step([&] { pool->send(std::vector<const Block*>(kChunkBlocks, &held.back().block)); });
  step([&] {
    // A message whose blocks could not be mapped is gone.
    const Handle unread = handle.count > 0 ? std::exchange(handle, {}) : send(held.back().block);
    held.emplace_back(receive(*other, unread), 1);
  });
  step([&] { pool->resize({.size = 5 * kMiB / 2, .max_size = {}}); });
  step([&] { Filled::allocate(*other, 2 * kMiB, 2); });  // in part, a slab for a huge page
  step([&] { tend_now(*pool); });
  step([&] { CHECK(PoolReading::take(getpid(), fd).used_bytes == 2 * kMiB); });
  step([&] { host->reserve(os::File::in_memory("file"), 0, 100, 100); });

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
    pool->discard_messages(pool->this_process());
    Filled::allocate(*pool, kMiB / 8, 3);
    for (const int end : ends) close(end);
    CHECK(succeeded(child));
    pool->check_invariants();
    CHECK(bytes_in_memory(*pool) >= pool->stats().reserved_bytes + (2 * kMiB));  // two chunks
    slot.reset();
    other.reset();
    pool.reset();
  });
  return failures;
}

// Returns how many of the runs met an error.
int fail_each_call(int error, const std::set<std::string>& only,
                   const std::optional<std::string>& directory = {}) {
  int failures = 0;
  fault.error = error;
  fault.only = only;
  for (int call = 0; fault.countdown < 0; ++call) {
    fault.countdown = call;
    failures += live_through_faults(directory);
  }
  fault.countdown = -1;
  CHECK(fault.hit == only);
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
WRAP(int, fstat, (int a, struct stat* b), (a, b), false)
WRAP(ssize_t, read, (int a, void* b, size_t c), (a, b, c), false)
WRAP(ssize_t, pread, (int a, void* b, size_t c, off_t d), (a, b, c, d), false)
WRAP(int, fallocate, (int a, int mode, off_t c, off_t d), (a, mode, c, d), mode != 0)
WRAP(void*, mmap, (void* a, size_t b, int c, int d, int e, off_t f), (a, b, c, d, e, f), false)
WRAP(long, syscall, (long a, long b, long c, long d, long e, long f), (a, b, c, d, e, f), false)
WRAP(int, mprotect, (void* a, size_t b, int c), (a, b, c), false)
WRAP(int, getrlimit, (int a, rlimit* b), (a, b), false)
// clang-format on
extern "C" int __real_madvise(void* at, size_t size, int advice);
extern "C" int __wrap_madvise(void* at, size_t size, int advice) {
  constexpr int kCollapse = 25;
  if (fails("madvise", true)) return -1;
  const int result = __real_madvise(at, size, advice);
  if (advice != kCollapse || !slow_huge_pages) return result;
  ++*slow_huge_pages;
  return usleep(5000);
}
// NOLINTEND

TEST(each_call_failing_for_want_of_space_gives_an_error_and_a_working_pool) {
  CHECK(fail_each_call(ENOSPC, {"mkostemp", "unlink", "fallocate"}, ".") > 0);
}

TEST(each_call_failing_for_want_of_memory_gives_an_error_and_a_working_pool) {
  CHECK(fail_each_call(ENOMEM, {"fcntl", "fstat", "read", "pread", "fallocate", "mmap", "mprotect",
                                "madvise", "getrlimit"}) > 0);
}

TEST(each_call_failing_for_want_of_descriptors_gives_an_error_and_a_working_pool) {
  CHECK(fail_each_call(EMFILE, {"memfd_create", "open"}) > 0);
}

TEST(each_interrupted_call_is_repeated) {
  fault.error = EINTR;
  fault.only = {"mkostemp", "unlink", "open", "fcntl", "read", "pread", "fallocate"};
  fault.period = 1;
  fault.countdown = 0;
  CHECK(live_through_faults(".") == 0);
  fault.countdown = -1;
  CHECK(fault.hit == fault.only);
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
  // Before the fork, the check of the descriptor, mmap and mremap can each fail.
  CHECK(children_ended == 3 && fault.hit.contains("syscall"));
}

TEST(pool_works_without_the_optional_calls) {
  fault.no_optional_calls = true;
  for (const int error : {ENOTSUP, EINVAL}) {
    fault.error = error;
    CHECK(live_through_faults({}) == 0);
  }
}

TEST(default_size_is_reserved_at_once_but_gets_slow_huge_pages_when_it_is_used) {
  if (!os::huge_pages_are_wanted()) skip("this host wants no huge pages");
  slow_huge_pages = 0;
  const auto pool = Pool::create(Headroom("", false),
                                 {.size = 8 * kSlab, .max_size = {}, .is_default = true}, {});
  const uint64_t reserved = bytes_in_memory(*pool);
  CHECK(slow_huge_pages == 1 && reserved > 8 * kSlab);
  for (const uint64_t seed : {1U, 2U}) {
    CHECK(Filled::allocate(*pool, (2 * kSlab) + 1, seed).intact());
    CHECK(slow_huge_pages == 3 && bytes_in_memory(*pool) == reserved);
  }
  // A huge page would take back what a slab has given up.
  pool->resize({.size = (3 * kSlab) + kMiB, .max_size = {}});
  CHECK(Filled::allocate(*pool, (3 * kSlab) + 1, 3).intact());
  CHECK(slow_huge_pages == 3 && bytes_in_memory(*pool) == reserved - (5 * kSlab) + kMiB);
}

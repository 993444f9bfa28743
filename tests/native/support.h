// What the native tests share: a registry, checks, and block contents computed from a seed.
#pragma once

#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <random>
#include <string>

#include "os/errors.h"
#include "pool/pool.h"

using namespace shmpool;

inline constexpr uint64_t kMiB = 1 << 20;

inline std::map<std::string, void (*)()>& tests() {
  static std::map<std::string, void (*)()> all;
  return all;
}

#define TEST(name)                                                      \
  static void name();                                                   \
  static const bool name##_known = tests().emplace(#name, name).second; \
  static void name()

#define CHECK(claim) check(claim, #claim, __FILE__, __LINE__)

inline const pid_t first_process = getpid();

inline void check(bool holds, const char* claim, const char* file, int line) {
  if (holds) return;
  std::fprintf(stderr, "%s:%d: failed: %s\n", file, line, claim);
  std::_Exit(1);
}

[[noreturn]] inline void skip(const char* reason) {
  std::printf("skipped: %s\n", reason);
  std::fflush(stdout);
  std::_Exit(0);
}

// What `action` throws as an `Error`, or nothing.
template <typename Error>
std::string thrown(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

// The block's bytes are `seed`'s if words all over it depend on it.
struct Filled {
  Filled(Block from, uint64_t seed) : block(std::move(from)), seed(seed) {}

  static Filled allocate(Pool& pool, uint64_t size, uint64_t seed) {
    Filled filled(pool.allocate(size), seed);
    filled.fill(seed);
    return filled;
  }

  void fill(uint64_t new_seed) {
    seed = new_seed;
    visit([](std::byte* at, uint64_t word, size_t size) { std::memcpy(at, &word, size); });
  }

  [[nodiscard]] bool intact() const {
    bool same = true;
    visit([&](std::byte* at, uint64_t word, size_t size) {
      same = same && std::memcmp(at, &word, size) == 0;
    });
    return same;
  }

  template <typename Visit>
  void visit(Visit visit) const {
    const auto bytes = block.bytes();
    std::byte* const data = bytes.data();
    const size_t size = bytes.size();
    // Blocks start on multiples of 64, so two small ones that overlap share a visited word. Large
    // ones, which would take most of the time, are visited four times in each page.
    const size_t step = size < Heap::kLargeBlock ? 64 : 1024;
    for (size_t at = 0; at < size; at += at < 256 ? 8 : step - (at % step)) {
      visit(data + at, (seed * 0x9e3779b97f4a7c15) + at, std::min<size_t>(8, size - at));
    }
  }

  Block block;
  uint64_t seed;
};

// Spread evenly over the powers of two up to 2^bits.
inline uint64_t random_size(std::mt19937_64& random, int bits) {
  const uint64_t most = uint64_t{2} << (random() % bits);
  return 1 + (random() % most);
}

// Without the memory check, no test depends on how much memory this machine has left.
inline std::shared_ptr<Pool> new_pool(uint64_t size, std::optional<uint64_t> max_size = {},
                                      const PoolOptions& options = {}) {
  return Pool::create(Headroom("", false), {.size = size, .max_size = max_size}, options);
}

// A host with 64 GiB, described in the current directory. A later call changes what is available.
inline Headroom made_up_host(uint64_t available) {
  mkdir("proc", S_IRWXU);
  std::FILE* file = std::fopen("proc/meminfo", "w");
  CHECK(file != nullptr);
  std::fprintf(file, "MemTotal: 67108864 kB\nMemAvailable: %lu kB\n", available / 1024);
  std::fclose(file);
  return Headroom(".");
}

// Another member of the pool, which has a slot and a mapping of its own.
inline std::shared_ptr<Pool> new_member(const Pool& pool) {
  return Pool::attach(pool.headroom(), os::File::duplicate(pool.file().fd()));
}

inline uint64_t bytes_in_memory(const Pool& pool) {
  struct stat status{};
  CHECK(fstat(pool.file().fd(), &status) == 0);
  return status.st_blocks * 512;
}

inline Handle send(const Block& block, std::optional<Owner> owner = {}) {
  const Block* const only = &block;
  return block.pool()->send({&only, 1}, owner);
}

inline Block receive(Pool& pool, const Handle& handle) {
  return std::move(pool.receive(handle).at(0));
}

inline bool is_stale(Pool& pool, const Handle& handle) {
  return !thrown<StaleHandle>([&] { pool.receive(handle); }).empty();
}

inline Owner owner_of(const Block& channel) { return channel.pool()->owner_of(channel); }

// Whether `pool` sees what another member writes.
inline bool arrives_intact(Pool& pool, uint64_t size) {
  const Filled sent = Filled::allocate(*new_member(pool), size, 7);
  return Filled(receive(pool, send(sent.block)), 7).intact();
}

// release_idle() looks only a few times a second.
inline void tend_now(Pool& pool) {
  pool.header().last_idle_check = pool.header().rests_until = 0;
  pool.release_idle();
}

// A value that a child and its parent both see.
template <typename T>
T& shared_with_children() {
  return *static_cast<T*>(
      mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
}

// A child of the first process dies with it, so that a failure leaves none waiting.
inline pid_t in_child(const std::function<void()>& action) {
  const bool is_first = getpid() == first_process;
  const pid_t pid = fork();
  CHECK(pid >= 0);
  if (pid > 0) return pid;
  if (is_first) prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (is_first && getppid() != first_process) std::_Exit(1);
  action();
  std::_Exit(0);
}

inline bool succeeded(pid_t child) {
  int status = 0;
  return waitpid(child, &status, 0) == child && status == 0;
}

// Lets one process wait for another.
class Signal {
 public:
  Signal() { CHECK(pipe(ends_.data()) == 0); }
  void give() { CHECK(write(ends_[1], "", 1) == 1); }
  void await() {
    pollfd request{.fd = ends_[0], .events = POLLIN, .revents = 0};
    CHECK(poll(&request, 1, 20'000) == 1);  // not for ever, in case the other process has failed
    char byte = 0;
    CHECK(read(ends_[0], &byte, 1) == 1);
  }

 private:
  std::array<int, 2> ends_{};
};

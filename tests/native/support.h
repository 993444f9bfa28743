// What the native tests share: a registry, checks, and block contents computed from a seed.
#pragma once

#include <sys/wait.h>
#include <unistd.h>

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

inline void check(bool holds, const char* claim, const char* file, int line) {
  if (holds) return;
  std::fprintf(stderr, "%s:%d: failed: %s\n", file, line, claim);
  std::_Exit(1);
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

// The block's bytes are `seed`'s if each word (of a large block, some words) depends on it.
struct Filled {
  Filled(Block from, uint64_t seed) : block(std::move(from)), seed(seed) {}

  static Filled allocate(Pool& pool, uint64_t size, uint64_t seed) {
    Filled filled(pool.allocate(size), seed);
    filled.visit([](std::byte* at, uint64_t word, size_t size) { std::memcpy(at, &word, size); });
    return filled;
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
    // Blocks start on multiples of 64, so two that overlap share a visited word.
    const size_t step = bytes.size() > 4096 ? 64 : 8;
    for (size_t at = 0; at < bytes.size(); at += step) {
      visit(&bytes[at], (seed * 0x9e3779b97f4a7c15) + at, std::min<size_t>(8, bytes.size() - at));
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

inline std::shared_ptr<Pool> new_pool(uint64_t size, std::optional<uint64_t> max_size = {}) {
  return Pool::create(Headroom(), {.size = size, .max_size = max_size}, {});
}

inline Handle send(Pool& pool, Block& block) {
  Block* const only = &block;
  return pool.send({&only, 1});
}

// Sends a block from another member of the pool, which has a mapping of its own.
inline bool arrives_intact(Pool& pool, uint64_t size) {
  const auto sender = Pool::attach(Headroom(), pool.fd());
  Filled sent = Filled::allocate(*sender, size, 7);
  return Filled(std::move(pool.receive(send(*sender, sent.block)).at(0)), 7).intact();
}

inline pid_t in_child(const std::function<void()>& action) {
  const pid_t pid = fork();
  CHECK(pid >= 0);
  if (pid > 0) return pid;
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
    char byte = 0;
    CHECK(read(ends_[0], &byte, 1) == 1);
  }

 private:
  std::array<int, 2> ends_{};
};

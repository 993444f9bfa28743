// Every system call of the pool. A failure throws std::system_error, except where a function
// returns bool: some kernels and sandboxes lack those calls, or their callers cannot throw.
// Locking: none of its own.
#pragma once

#include <pthread.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace shmpool::os {

inline constexpr uint64_t kUnlimited = UINT64_MAX;

// An owned, close-on-exec descriptor.
class File {
 public:
  File() = default;
  File(File&& other) noexcept : fd_(other.release()) {}
  File& operator=(File other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~File();

  static File in_memory(const char* name);
  static File unlinked_in(const std::string& directory);
  static File duplicate(int fd);

  // The same file through a new open file description, whose locks are its own.
  [[nodiscard]] File reopen() const;
  [[nodiscard]] int fd() const { return fd_; }
  int release() { return std::exchange(fd_, -1); }

  void read_start(std::span<std::byte> into) const;
  void reserve(uint64_t offset, uint64_t size) const;
  bool punch(uint64_t offset, uint64_t size) const;

  // The kernel drops the lock with the last reference to this description, however it ends.
  void lock_byte(uint64_t offset) const;
  [[nodiscard]] bool byte_is_locked(uint64_t offset) const;

 private:
  friend std::optional<std::string> read_text(const std::string& path);
  explicit File(int fd) : fd_(fd) {}
  int fd_ = -1;
};

enum class Sharing : uint8_t { kShared, kCopyOnWrite };

// A shared mapping. It is inaccessible until exposed and is left out of
// core dumps, so that neither mlockall nor a crash fills the sparse file behind it.
class Mapping {
 public:
  Mapping(const File& file, uint64_t size);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  [[nodiscard]] std::byte* at(uint64_t offset) const { return start_ + offset; }
  void expose(uint64_t offset, uint64_t size) const;
  bool populate(uint64_t offset, uint64_t size) const;
  // Maps whole pages anew at the same address, in one step or not at all.
  [[nodiscard]] bool remap(const File& file, uint64_t offset, uint64_t size, Sharing sharing) const;

 private:
  std::byte* start_;
  uint64_t size_;
};

// A mutex in shared memory that outlives the death of its owner.
class RobustMutex {
 public:
  void init();
  // Returns true if the last owner died holding it. Throws once `patience` has run out.
  bool lock(std::chrono::seconds patience);
  void unlock() { pthread_mutex_unlock(&mutex_); }

 private:
  pthread_mutex_t mutex_;
};

// Nothing if the file is absent or not ours to read.
std::optional<std::string> read_text(const std::string& path);
uint64_t page_size();
uint64_t address_space_left();
uint64_t file_size_limit();
uint64_t random_id();
void on_fork(void (*prepare)(), void (*parent)(), void (*child)());
// Makes a loaded library call `replacement` in place of a function that it imports.
bool redirect(const std::string& library, std::string_view function, void* replacement);

}  // namespace shmpool::os

// Every system call of the pool. A failure throws std::system_error, except where a function
// returns bool: some kernels and sandboxes lack those calls, or their callers cannot throw.
// Locking: none of its own.
#pragma once

#include <pthread.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace shmpool::os {

inline constexpr uint64_t kUnlimited = UINT64_MAX;

inline constexpr uint64_t kHugePage = 2 << 20;

// An owned, close-on-exec descriptor above 2, where no stray write to stderr can land. A program
// may close it and reuse its number, so every use first checks that it is still the same file.
class File {
 public:
  File() = default;
  File(File&& other) noexcept : fd_(other.release()), identity_(std::move(other.identity_)) {}
  File& operator=(File other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(identity_, other.identity_);
    return *this;
  }
  ~File();

  // Takes `fd` over, and closes it if that fails.
  static File adopt(int fd);
  static File in_memory(const char* name);  // it can be sealed
  static File unlinked_in(const std::string& directory);
  static File duplicate(int fd);
  // Opens the file behind another process's descriptor, if it is a regular one.
  static File of_process(int pid, int fd, bool writable);

  // The same file through a new open file description, whose locks are its own.
  [[nodiscard]] File reopen() const;
  [[nodiscard]] bool intact() const;
  [[nodiscard]] int fd() const;
  [[nodiscard]] int number() const { return fd_; }  // unchecked
  int release() { return std::exchange(fd_, -1); }

  // Returns false if the file ends too soon.
  [[nodiscard]] bool read_at(uint64_t offset, std::span<std::byte> into) const;
  // Returns false if the descriptor was closed, or if not all of the bytes were written.
  bool write_at(uint64_t offset, std::string_view bytes) const;
  void reserve(uint64_t offset, uint64_t size) const;
  bool punch(uint64_t offset, uint64_t size) const;

  // The kernel drops the lock with the last reference to this description, however it ends.
  void lock_byte(uint64_t offset) const;
  [[nodiscard]] bool byte_is_locked(uint64_t offset) const;

 private:
  int fd_ = -1;
  std::pair<uint64_t, uint64_t> identity_;  // device and inode
};

enum class Sharing : uint8_t { kShared, kCopyOnWrite };

enum class Placement : uint8_t {
  kGuarded,     // between two inaccessible pages, which a stray write does not get past
  kOnHugePage,  // at a multiple of kHugePage
};

// A shared mapping of a part of a file. It is inaccessible until exposed and is left out of core
// dumps, so that neither mlockall nor a crash fills the sparse file behind it.
class Mapping {
 public:
  // `spare` is a mapping of the same file that is never exposed. If the program has closed the
  // descriptor, the file is reached through that.
  Mapping(const File& file, uint64_t offset, uint64_t size, Placement placement,
          const Mapping* spare = nullptr);
  Mapping(Mapping&& other) noexcept
      : addresses_(std::exchange(other.addresses_, {})), start_(other.start_) {}
  Mapping& operator=(Mapping other) noexcept {
    std::swap(addresses_, other.addresses_);
    std::swap(start_, other.start_);
    return *this;
  }
  ~Mapping();

  [[nodiscard]] std::byte* at(uint64_t offset) const { return start_ + offset; }
  // Makes the first `size` bytes accessible.
  void expose(uint64_t size) const;
  // Keeps the first `size` bytes, which are whole pages, and returns the rest.
  Mapping split(uint64_t size) noexcept;

 private:
  explicit Mapping(std::span<std::byte> addresses)
      : addresses_(addresses), start_(addresses.data()) {}

  std::span<std::byte> addresses_;
  std::byte* start_;
};

// These four take whole pages of a Mapping.
bool populate(std::span<std::byte> pages);
// Drops this process's page table entries. The file keeps its contents.
bool unpopulate(std::span<std::byte> pages);
// Backs the pages with one huge page, which fills their holes. One of them must be there already.
bool collapse(std::span<std::byte> pages);
// Maps the pages anew from `offset` in the file, at the same address, in one step or not at all.
[[nodiscard]] bool remap(std::span<std::byte> pages, const File& file, uint64_t offset,
                         Sharing sharing);

inline constexpr std::chrono::milliseconds kLockWait(20);
enum class Locked : uint8_t { kNo, kYes, kFromDeadOwner };

// A mutex in shared memory that outlives the death of its owner.
class RobustMutex {
 public:
  void init();
  // Waits for one kLockWait at most: a wake-up is lost if the waiter it was meant for is killed.
  Locked try_lock();
  void unlock() { pthread_mutex_unlock(&mutex_); }

 private:
  pthread_mutex_t mutex_;
};

// One of the kernel's small files about memory. Empty if it is absent or not ours to read.
std::string read_text(const std::string& path);
struct MachineMemory {
  uint64_t total, shared;
};
MachineMemory machine_memory();
// False after setuid, when even the same user cannot open this process's descriptors in /proc.
bool is_open_to_its_user();
uint64_t page_size();
uint64_t address_space_limit();
uint64_t address_space_left();
uint64_t file_size_limit();
// What a process has in memory, apart from files. `process` is its directory in /proc. It is 0 if
// that does not say.
uint64_t anonymous_bytes(const std::string& process = "/proc/self") noexcept;
uint64_t random_id();
void on_fork(void (*prepare)(), void (*parent)(), void (*child)());
// Whether the other end of a pipe or a socket pair is still open in any process.
bool has_peer(int fd);
// Whether a write to a pipe would wait.
bool is_full(int fd);

// Defined in threads.cpp.
int process_id();
int thread_id();
// Whether the kernel still counts a thread of this process, as it does for a moment after its end.
bool thread_exists(int id);
// Starts a detached thread that takes no signals, so that they reach the program's own threads.
bool start_thread(void* (*run)(void*));
// Nanoseconds on a clock that all processes share, the one behind Python's time.monotonic().
uint64_t now();
std::chrono::nanoseconds process_cpu_time();
std::chrono::nanoseconds thread_cpu_time();

// Defined in symbols.cpp. Null if the library is not loaded or lacks the symbol.
void* find_symbol(const char* library, const char* name);
// The size of the exported object that contains `address`, or 0.
uint64_t symbol_size(const void* address);

}  // namespace shmpool::os

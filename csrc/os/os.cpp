#include "os/os.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cstdlib>
#include <ctime>
#include <random>
#include <sstream>
#include <system_error>

#include "os/errors.h"

namespace shmpool::os {
namespace {

// Spelled out because the headers of a manylinux build are older than the kernels it runs on.
constexpr int kPopulateRead = 22;  // MADV_POPULATE_READ, Linux 5.14
constexpr int kCollapse = 25;      // MADV_COLLAPSE, Linux 6.1

template <typename Call>
auto uninterrupted(Call call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

template <typename Call>
auto must(std::string_view action, Call call) {
  const auto result = uninterrupted(call);
  if (const int error = errno; result < 0) fail_to(error, std::string(action));
  return result;
}

flock write_lock_on(uint64_t offset) {
  flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = static_cast<off_t>(offset);
  lock.l_len = 1;
  return lock;
}

void unmap(std::span<std::byte> pages) {
  if (!pages.empty()) munmap(pages.data(), pages.size());
}

// Maps `pages` from `offset` in the file that `model` maps, with no descriptor. An old size of 0
// makes mremap copy a shared mapping.
bool map_like(const std::byte* model, std::span<std::byte> pages, uint64_t offset) {
  const size_t none = 0;
  return syscall(SYS_mremap, model, none, pages.size(), MREMAP_MAYMOVE | MREMAP_FIXED,
                 pages.data()) != -1 &&
         remap_file_pages(pages.data(), pages.size(), 0, offset / getpagesize(), MAP_NONBLOCK) == 0;
}

struct Footprint {
  uint64_t mapped, anonymous;
};

Footprint footprint_of(const std::string& process) {
  uint64_t mapped = 0;
  uint64_t resident = 0;
  uint64_t shared = 0;
  std::istringstream(read_text(process + "/statm")) >> mapped >> resident >> shared;
  return {.mapped = mapped * page_size(),
          .anonymous = (resident - std::min(resident, shared)) * page_size()};
}

uint64_t soft_limit(int resource) {
  rlimit limit{};
  must("read a resource limit", [&] { return getrlimit(resource, &limit); });
  return limit.rlim_cur == RLIM_INFINITY ? kUnlimited : limit.rlim_cur;
}

}  // namespace

File::~File() {
  if (fd_ >= 0 && intact()) close(fd_);
}

bool File::intact() const {
  struct stat status{};
  return fstat(fd_, &status) == 0 && identity_ == decltype(identity_)(status.st_dev, status.st_ino);
}

int File::fd() const {
  if (intact()) return fd_;
  fail_to(EBADF,
          "use one of its files, because this process has closed the descriptor. Leave shmpool's"
          " descriptors open in a process that shares tensors or runs loaders");
}

File File::adopt(int fd) {
  struct stat status{};
  must("examine a descriptor", [&] { return fstat(fd, &status); });
  File file;
  file.fd_ = fd;
  file.identity_ = {status.st_dev, status.st_ino};
  if (fd <= STDERR_FILENO) return duplicate(fd);
  return file;
}

File File::in_memory(const char* name) {
  constexpr unsigned kFlags = MFD_CLOEXEC | MFD_ALLOW_SEALING;
  return adopt(must("create a memfd", [&] { return memfd_create(name, kFlags); }));
}

File File::unlinked_in(const std::string& directory) {
  std::string path;
  const int fd = must("create a file in " + directory, [&] {
    path = directory + "/shmpool-XXXXXX";
    return mkostemp(path.data(), O_CLOEXEC);
  });
  File file = adopt(fd);
  must("unlink " + path, [&] { return unlink(path.c_str()); });
  return file;
}

File File::duplicate(int fd) {
  return adopt(
      must("copy a descriptor", [&] { return fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1); }));
}

File File::of_process(int pid, int fd, bool writable) {
  // O_PATH opens nothing yet, so a device or a pipe that has taken the number is left alone.
  const std::string path = "/proc/" + std::to_string(pid) + "/fd/" + std::to_string(fd);
  const File found =
      adopt(must("open " + path, [&] { return open(path.c_str(), O_PATH | O_CLOEXEC); }));
  struct stat status{};
  must("examine " + path, [&] { return fstat(found.fd_, &status); });
  if (!S_ISREG(status.st_mode)) throw ForeignFile(path + " is not a pool");
  const std::string own = "/proc/self/fd/" + std::to_string(found.fd_);
  const int flags = writable ? O_RDWR | O_CLOEXEC | O_NONBLOCK : O_RDONLY | O_CLOEXEC | O_NONBLOCK;
  return adopt(must("open " + path, [&] { return open(own.c_str(), flags); }));
}

File File::reopen() const {
  const std::string path = "/proc/self/fd/" + std::to_string(fd());
  return adopt(must("open " + path, [&] { return open(path.c_str(), O_RDWR | O_CLOEXEC); }));
}

bool File::read_at(uint64_t offset, std::span<std::byte> into) const {
  const auto count = must("read the pool's tables", [&] {
    return pread(fd(), into.data(), into.size(), static_cast<off_t>(offset));
  });
  return std::cmp_equal(count, into.size());
}

bool File::write_at(uint64_t offset, std::string_view bytes) const {
  const auto at = static_cast<off_t>(offset);
  return intact() && pwrite(fd_, bytes.data(), bytes.size(), at) == std::ssize(bytes);
}

void File::reserve(uint64_t offset, uint64_t size) const {
  must("reserve memory with fallocate",
       [&] { return fallocate(fd(), 0, static_cast<off_t>(offset), static_cast<off_t>(size)); });
}

bool File::punch(uint64_t offset, uint64_t size) const {
  return intact() && uninterrupted([&] {
                       return fallocate(fd_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                                        static_cast<off_t>(offset), static_cast<off_t>(size));
                     }) == 0;
}

void File::lock_byte(uint64_t offset) const {
  flock lock = write_lock_on(offset);
  must("lock the pool's file", [&] { return fcntl(fd(), F_OFD_SETLK, &lock); });
}

bool File::byte_is_locked(uint64_t offset) const {
  flock lock = write_lock_on(offset);
  must("test a lock on the pool's file", [&] { return fcntl(fd(), F_OFD_GETLK, &lock); });
  return lock.l_type != F_UNLCK;
}

Mapping::Mapping(const File& file, uint64_t offset, uint64_t size, Placement placement,
                 const Mapping* spare) {
  const char* const action = "map the pool (is ulimit -v or vm.max_map_count low?)";
  const int fd = spare != nullptr && !file.intact() ? -1 : file.fd();
  const uint64_t guard = placement == Placement::kGuarded ? page_size() : 0;
  const uint64_t alignment = placement == Placement::kOnHugePage ? kHugePage : page_size();
  size = (size + page_size() - 1) / page_size() * page_size();
  const uint64_t wanted = size + (2 * guard);
  const uint64_t room = wanted + alignment - page_size();
  void* found = mmap(nullptr, room, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (found == MAP_FAILED) fail_to(errno, action);
  const std::span all(static_cast<std::byte*>(found), room);
  const uint64_t skipped = -std::bit_cast<uintptr_t>(found) % alignment;
  addresses_ = all.subspan(skipped, wanted);
  start_ = addresses_.data() + guard;
  const bool is_mapped = fd < 0 ? map_like(spare->at(0), {start_, size}, offset)
                                : mmap(start_, size, PROT_NONE, MAP_SHARED | MAP_FIXED, fd,
                                       static_cast<off_t>(offset)) != MAP_FAILED;
  if (!is_mapped) {
    const int error = errno;
    unmap(all);
    fail_to(error, action);
  }
  unmap(all.first(skipped));
  unmap(all.subspan(skipped + wanted));
  madvise(start_, size, MADV_DONTDUMP);
}

Mapping::~Mapping() { unmap(addresses_); }

void Mapping::expose(uint64_t size) const {
  must("make the pool accessible", [&] { return mprotect(start_, size, PROT_READ | PROT_WRITE); });
}

Mapping Mapping::split(uint64_t size) noexcept {
  const auto kept = static_cast<size_t>(at(size) - addresses_.data());
  return Mapping(std::exchange(addresses_, addresses_.first(kept)).subspan(kept));
}

bool populate(std::span<std::byte> pages) {
  // Read faults map 16 pages at a time, and shared memory is mapped writable all the same.
  return madvise(pages.data(), pages.size(), kPopulateRead) == 0;
}

bool unpopulate(std::span<std::byte> pages) {
  return madvise(pages.data(), pages.size(), MADV_DONTNEED) == 0;
}

bool collapse(std::span<std::byte> pages) {
  return madvise(pages.data(), pages.size(), kCollapse) == 0;
}

bool remap(std::span<std::byte> pages, const File& file, uint64_t offset, Sharing sharing) try {
  // Mapped elsewhere and then moved, because a MAP_FIXED that fails can leave a hole.
  const int flags = sharing == Sharing::kShared ? MAP_SHARED : MAP_PRIVATE;
  const size_t size = pages.size();
  void* fresh =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, file.fd(), static_cast<off_t>(offset));
  if (fresh == MAP_FAILED) return false;
  madvise(fresh, size, MADV_DONTDUMP);  // or it would not merge with its neighbours again
  // The raw call, because old releases of UCX hook mremap and drop its last argument.
  const auto moved =
      syscall(SYS_mremap, fresh, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, pages.data());
  if (std::bit_cast<std::byte*>(moved) == pages.data()) return true;
  munmap(moved == -1 ? fresh : std::bit_cast<void*>(moved), size);
  return false;
} catch (const std::system_error&) {
  return false;
}

void RobustMutex::init() {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  const int error = pthread_mutex_init(&mutex_, &attributes);
  pthread_mutexattr_destroy(&attributes);
  if (error != 0) fail_to(error, "create the pool's lock");
}

Locked RobustMutex::try_lock() {
  int result = pthread_mutex_trylock(&mutex_);
  if (result == EBUSY) {
    const std::chrono::nanoseconds end =
        std::chrono::system_clock::now().time_since_epoch() + kLockWait;
    const timespec deadline{.tv_sec = end.count() / std::nano::den,
                            .tv_nsec = end.count() % std::nano::den};
    result = pthread_mutex_timedlock(&mutex_, &deadline);
  }
  if (result == ETIMEDOUT) return Locked::kNo;
  if (result == EOWNERDEAD) {
    pthread_mutex_consistent(&mutex_);
    return Locked::kFromDeadOwner;
  }
  if (result != 0) fail_to(result, "take the pool's lock");
  return Locked::kYes;
}

std::string read_text(const std::string& path) {
  const int fd = uninterrupted([&] { return open(path.c_str(), O_RDONLY | O_CLOEXEC); });
  if (const int error = errno; fd < 0) {
    if (error == ENOENT || error == ENOTDIR || error == EACCES || error == EPERM) return {};
    fail_to(error, "open " + path);
  }
  const File file = File::adopt(fd);
  std::string text;
  std::array<char, 4096> buffer{};
  const auto read_more = [&] { return read(file.number(), buffer.data(), buffer.size()); };
  while (const auto count = must("read " + path, read_more)) text.append(buffer.data(), count);
  return text;
}

MachineMemory machine_memory() {
  struct sysinfo figures{};
  must("read the machine's memory", [&] { return sysinfo(&figures); });
  return {.total = figures.totalram * figures.mem_unit,
          .shared = figures.sharedram * figures.mem_unit};
}

bool is_open_to_its_user() { return prctl(PR_GET_DUMPABLE) == 1; }

uint64_t page_size() { return getpagesize(); }

uint64_t anonymous_bytes(const std::string& process) noexcept try {
  return footprint_of(process).anonymous;
} catch (const std::exception&) {  // no descriptor or no memory is left, or the process has ended
  return 0;
}

uint64_t address_space_limit() { return soft_limit(RLIMIT_AS); }

uint64_t address_space_left() {
  const uint64_t limit = address_space_limit();
  if (limit == kUnlimited) return limit;
  return limit - std::min(limit, footprint_of("/proc/self").mapped);
}

uint64_t file_size_limit() { return soft_limit(RLIMIT_FSIZE); }

uint64_t random_id() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>()(device);
}

void on_fork(void (*prepare)(), void (*parent)(), void (*child)()) {
  const int error = pthread_atfork(prepare, parent, child);
  if (error != 0) fail_to(error, "register its fork handlers");
}

bool has_peer(int fd) {
  pollfd request{.fd = fd, .events = 0, .revents = 0};
  return uninterrupted([&] { return poll(&request, 1, 0); }) == 0;
}

bool is_full(int fd) {
  pollfd request{.fd = fd, .events = POLLOUT, .revents = 0};
  return uninterrupted([&] { return poll(&request, 1, 0); }) == 0;
}

}  // namespace shmpool::os

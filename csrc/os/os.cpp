#include "os/os.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cstdlib>
#include <ctime>
#include <map>
#include <random>
#include <system_error>

namespace shmpool::os {
namespace {

// Spelled out because the headers of a manylinux build are older than the kernels it runs on.
constexpr int kPopulateRead = 22;  // MADV_POPULATE_READ, Linux 5.14

[[noreturn]] void fail(int error, const std::string& action) {
  throw std::system_error(error, std::generic_category(), "shmpool could not " + action);
}

template <typename Call>
auto uninterrupted(Call call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

template <typename Call>
auto must(const std::string& action, Call call) {
  const auto result = uninterrupted(call);
  if (result < 0) fail(errno, action);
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

uint64_t soft_limit(int resource) {
  rlimit limit{};
  must("read a resource limit", [&] { return getrlimit(resource, &limit); });
  return limit.rlim_cur == RLIM_INFINITY ? kUnlimited : limit.rlim_cur;
}

}  // namespace

File::~File() {
  if (fd_ >= 0) close(fd_);
}

File File::in_memory(const char* name) {
  return File(must("create a memfd", [&] { return memfd_create(name, MFD_CLOEXEC); }));
}

File File::unlinked_in(const std::string& directory) {
  std::string path;
  File file(must("create a file in " + directory, [&] {
    path = directory + "/shmpool-XXXXXX";
    return mkostemp(path.data(), O_CLOEXEC);
  }));
  must("unlink " + path, [&] { return unlink(path.c_str()); });
  return file;
}

File File::duplicate(int fd) {
  return File(must("copy the pool's descriptor", [&] { return fcntl(fd, F_DUPFD_CLOEXEC, 0); }));
}

File File::reopen() const {
  const std::string path = "/proc/self/fd/" + std::to_string(fd_);
  return File(must("open " + path, [&] { return open(path.c_str(), O_RDWR | O_CLOEXEC); }));
}

void File::read_start(std::span<std::byte> into) const {
  const std::string action = "read the pool's header";
  const auto count = must(action, [&] { return pread(fd_, into.data(), into.size(), 0); });
  if (std::cmp_not_equal(count, into.size())) fail(ENODATA, action);
}

void File::reserve(uint64_t offset, uint64_t size) const {
  must("reserve memory with fallocate",
       [&] { return fallocate(fd_, 0, static_cast<off_t>(offset), static_cast<off_t>(size)); });
}

bool File::punch(uint64_t offset, uint64_t size) const {
  return uninterrupted([&] {
           return fallocate(fd_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                            static_cast<off_t>(offset), static_cast<off_t>(size));
         }) == 0;
}

void File::lock_byte(uint64_t offset) const {
  flock lock = write_lock_on(offset);
  must("lock the pool's file", [&] { return fcntl(fd_, F_OFD_SETLK, &lock); });
}

bool File::byte_is_locked(uint64_t offset) const {
  flock lock = write_lock_on(offset);
  must("test a lock on the pool's file", [&] { return fcntl(fd_, F_OFD_GETLK, &lock); });
  return lock.l_type != F_UNLCK;
}

Mapping::Mapping(const File& file, uint64_t size)
    : start_(static_cast<std::byte*>(mmap(nullptr, size, PROT_NONE, MAP_SHARED, file.fd(), 0))),
      size_(size) {
  if (start_ == MAP_FAILED) fail(errno, "map the pool (is ulimit -v low?)");
  madvise(start_, size, MADV_DONTDUMP);
}

Mapping::~Mapping() { munmap(start_, size_); }

void Mapping::expose(uint64_t offset, uint64_t size) const {
  must("make the pool accessible",
       [&] { return mprotect(at(offset), size, PROT_READ | PROT_WRITE); });
}

bool Mapping::populate(uint64_t offset, uint64_t size) const {
  // Read faults map 16 pages at a time, and shared memory is mapped writable all the same.
  return madvise(at(offset), size, kPopulateRead) == 0;
}

bool Mapping::remap(const File& file, uint64_t offset, uint64_t size, Sharing sharing) const {
  // Mapped elsewhere and then moved, because a MAP_FIXED that fails can leave a hole.
  const int flags = sharing == Sharing::kShared ? MAP_SHARED : MAP_PRIVATE;
  void* pages =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, file.fd(), static_cast<off_t>(offset));
  if (pages == MAP_FAILED) return false;
  madvise(pages, size, MADV_DONTDUMP);  // or it would not merge with its neighbours again
  if (mremap(pages, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, at(offset)) != MAP_FAILED)
    return true;
  munmap(pages, size);
  return false;
}

void RobustMutex::init() {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  const int error = pthread_mutex_init(&mutex_, &attributes);
  pthread_mutexattr_destroy(&attributes);
  if (error != 0) fail(error, "create the pool's lock");
}

bool RobustMutex::lock(std::chrono::seconds patience) {
  // Short waits, because a wake-up is lost if the waiter it was meant for is killed. They are
  // counted, not timed, so that a job which was suspended as a whole does not give up on resuming.
  constexpr std::chrono::nanoseconds kWait = std::chrono::milliseconds(20);
  int result = pthread_mutex_trylock(&mutex_);
  for (auto waits = patience / kWait; result == EBUSY || result == ETIMEDOUT; --waits) {
    if (waits == 0) {
      fail(ETIMEDOUT, "take the pool's lock in " + std::to_string(patience.count()) +
                          " s. A process is stopped while holding it (SIGSTOP, a debugger);"
                          " continue or end that process");
    }
    const std::chrono::nanoseconds end =
        std::chrono::system_clock::now().time_since_epoch() + kWait;
    const timespec deadline{.tv_sec = end.count() / std::nano::den,
                            .tv_nsec = end.count() % std::nano::den};
    result = pthread_mutex_timedlock(&mutex_, &deadline);
  }
  if (result == EOWNERDEAD) {
    pthread_mutex_consistent(&mutex_);
    return true;
  }
  if (result != 0) fail(result, "take the pool's lock");
  return false;
}

std::optional<std::string> read_text(const std::string& path) {
  const File file(uninterrupted([&] { return open(path.c_str(), O_RDONLY | O_CLOEXEC); }));
  if (file.fd() < 0) {
    const int error = errno;
    if (error == ENOENT || error == ENOTDIR || error == EACCES || error == EPERM) return {};
    fail(error, "open " + path);
  }
  std::string text;
  std::array<char, 4096> buffer{};
  const auto read_more = [&] { return read(file.fd(), buffer.data(), buffer.size()); };
  while (const auto count = must("read " + path, read_more)) text.append(buffer.data(), count);
  return text;
}

uint64_t page_size() { return getpagesize(); }

uint64_t address_space_left() {
  const uint64_t limit = soft_limit(RLIMIT_AS);
  if (limit == kUnlimited) return limit;
  const uint64_t used = std::stoull(read_text("/proc/self/statm").value_or("0")) * getpagesize();
  return limit - std::min(limit, used);
}

uint64_t file_size_limit() { return soft_limit(RLIMIT_FSIZE); }

uint64_t random_id() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>()(device);
}

void on_fork(void (*prepare)(), void (*parent)(), void (*child)()) {
  const int error = pthread_atfork(prepare, parent, child);
  if (error != 0) fail(error, "register its fork handlers");
}

bool redirect(const std::string& library, std::string_view function, void* replacement) {
  void* handle = dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  link_map* loaded = nullptr;
  if (handle == nullptr || dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&loaded)) != 0)
    return false;
  std::map<Elf64_Sxword, uintptr_t> dynamic;
  for (const auto* entry = loaded->l_ld; entry->d_tag != DT_NULL; ++entry) {
    dynamic[entry->d_tag] = entry->d_un.d_ptr;
  }
  if (dynamic[DT_SYMTAB] < loaded->l_addr) return false;  // only glibc stores addresses there
  const auto* symbols = std::bit_cast<const Elf64_Sym*>(dynamic[DT_SYMTAB]);
  const auto* names = std::bit_cast<const char*>(dynamic[DT_STRTAB]);
  bool found = false;
  for (const auto& [table, size] : {std::pair(DT_JMPREL, DT_PLTRELSZ), {DT_RELA, DT_RELASZ}}) {
    const auto* first = std::bit_cast<const Elf64_Rela*>(dynamic[table]);
    for (const Elf64_Rela& import : std::span(first, dynamic[size] / sizeof(Elf64_Rela))) {
      if (function != names + symbols[ELF64_R_SYM(import.r_info)].st_name) continue;
      const uintptr_t slot = loaded->l_addr + import.r_offset;
      void* page = std::bit_cast<void*>(slot - (slot % getpagesize()));
      if (mprotect(page, 1, PROT_READ | PROT_WRITE) != 0) return false;
      *std::bit_cast<void**>(slot) = replacement;
      found = true;
    }
  }
  return found;
}

}  // namespace shmpool::os

// Preloaded into the jobs of test_sweep.py. It takes a checksum of Python's whole small-object heap
// before and after each sweep, and sets off a write just before the kernel replaces a page.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { kMostArenas = 4096 };
enum Ambush { kNone, kSignal, kSignalOnThread, kPipe, kTimedWait, kSharedWait, kSpin, kDeath };

static uint64_t* arenas[kMostArenas];
static size_t arena_sizes[kMostArenas];
static int checking;
static uint64_t before;
long sweeps, changed_by_sweeps, checked_bytes;

static enum Ambush ambush;
static uint8_t** targets;
static long target_count;
static uint8_t* volatile aimed;
static volatile int spinner_may_write;
static int pipe_ends[2];
static sem_t semaphore;
volatile long writes;
static int* one_has_died;  // shared by all the processes of a job

__attribute__((constructor)) static void share_with_forks(void) {
  one_has_died = mmap(NULL, sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
}

static int is_arena(size_t size) { return size == 1 << 20 || size == 2 << 20; }

static void replace_arena(void* old, void* with, size_t size) {
  for (int each = 0; each < kMostArenas; ++each) {
    if (arenas[each] == old) {
      arenas[each] = with;
      arena_sizes[each] = size;
      return;
    }
  }
}

void* mmap64(void* at, size_t size, int protection, int flags, int fd, off64_t offset) {
  void* start = (void*)syscall(SYS_mmap, at, size, protection, flags, fd, offset);
  if (is_arena(size) && flags == (MAP_PRIVATE | MAP_ANONYMOUS)) replace_arena(NULL, start, size);
  return start;
}

int munmap(void* start, size_t size) {
  if (is_arena(size)) replace_arena(start, NULL, 0);
  return (int)syscall(SYS_munmap, start, size);
}

static uint64_t checksum(void) {
  uint64_t sum = 0;
  checked_bytes = 0;
  for (int each = 0; each < kMostArenas; ++each) {
    for (size_t word = 0; word < arena_sizes[each] / 8; ++word) sum = sum * 3 + arenas[each][word];
    checked_bytes += arena_sizes[each];
  }
  return sum;
}

void check_sweeps(void) { checking = 1; }

// A sweep changes mappings only while it has blocked all signals.
int pthread_sigmask(int how, const sigset_t* set, sigset_t* old) {
  int (*real)(int, const sigset_t*, sigset_t*) = dlsym(RTLD_NEXT, "pthread_sigmask");
  if (checking == 1 && how == SIG_BLOCK && set && sigismember(set, SIGUSR2)) {
    before = checksum();
    checking = 2;
  } else if (checking == 2 && how == SIG_SETMASK) {
    changed_by_sweeps += checksum() != before;
    ++sweeps;
    checking = 1;
  }
  return real(how, set, old);
}

static void write_to_target(int unused) {
  ++*aimed;
  ++writes;
}

static void* wait_and_write(void* unused) {
  for (;;) {
    char byte;
    struct timespec late = {.tv_sec = time(NULL) + 3600};
    if (ambush == kPipe && read(pipe_ends[0], &byte, 1) != 1) continue;
    if (ambush == kTimedWait && sem_timedwait(&semaphore, &late) != 0) continue;
    if ((ambush == kSharedWait || ambush == kSignalOnThread) && sem_wait(&semaphore) != 0) continue;
    while (ambush == kSpin && !spinner_may_write) continue;
    spinner_may_write = 0;
    write_to_target(0);
  }
}

void lay_ambush(enum Ambush kind, uint8_t** addresses, long count) {
  ambush = kind, targets = addresses, target_count = count;
  if (pipe(pipe_ends) != 0 || sem_init(&semaphore, kind == kSharedWait, 0) != 0) _exit(3);
  if (kind == kSignal || kind == kSignalOnThread) signal(SIGUSR1, write_to_target);
  pthread_t thread;
  if (kind != kSignal && kind != kDeath) pthread_create(&thread, NULL, wait_and_write, NULL);
}

static void spring_ambush(uint8_t* start, size_t size) {
  for (long each = 0; each < target_count; ++each) {
    if (targets[each] < start || targets[each] >= start + size) continue;
    const long earlier = writes;
    aimed = targets[each];
    if (ambush == kSignal) raise(SIGUSR1);
    if (ambush == kSignalOnThread) kill(getpid(), SIGUSR1);
    if (ambush == kPipe && write(pipe_ends[1], "", 1) != 1) _exit(3);
    if (ambush == kTimedWait || ambush == kSharedWait) sem_post(&semaphore);
    spinner_may_write = 1;
    while (ambush != kSignal && writes == earlier) usleep(50);
    return;
  }
}

int madvise(void* start, size_t size, int advice) {
  if (advice == MADV_DONTNEED) spring_ambush(start, size);
  return (int)syscall(SYS_madvise, start, size, advice);
}

void* mremap(void* old, size_t old_size, size_t size, int flags, ...) {
  va_list more;
  va_start(more, flags);
  void* target = flags & MREMAP_FIXED ? va_arg(more, void*) : NULL;
  va_end(more);
  if (target) spring_ambush(target, size);
  return (void*)syscall(SYS_mremap, old, old_size, size, flags, target);
}

ssize_t pwrite(int fd, const void* bytes, size_t size, off_t offset) {
  const int dies = ambush == kDeath && is_arena(size) && !__sync_lock_test_and_set(one_has_died, 1);
  const ssize_t written = syscall(SYS_pwrite64, fd, bytes, dies ? size / 2 : size, offset);
  if (dies) raise(SIGKILL);
  return written;
}

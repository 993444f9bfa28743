#include "fate.h"

#include <pthread.h>
#include <sys/types.h>

#include <cerrno>
#include <csignal>

std::array<std::atomic<uint64_t>, kPlaces>* deaths;

namespace {

std::array<uint64_t, kPlaces> steps_left;
std::array<int, kPlaces> inside{1};  // everywhere is inside kAnywhere
// The pool's other mutex, the fork gate, is taken with pthread_mutex_lock and not noted here.
std::array<pthread_mutex_t*, 2> locks;

int note_lock(pthread_mutex_t* mutex, int result) {
  if (result == 0 || result == EOWNERDEAD) locks[inside[kInLock]++] = mutex;
  return result;
}

}  // namespace

void doom(Place place, uint64_t steps) { steps_left[place] = steps; }

void set_forking(bool forking) { inside[kInFork] = forking ? 1 : 0; }

// NOLINTBEGIN: the compiler and the linker dictate these names.
extern "C" {

void __sanitizer_cov_trace_pc() {
  // Plain pointers, since the linker may pick a traced copy of any inline function.
  auto* const left = reinterpret_cast<uint64_t*>(&steps_left);
  const auto* const in = reinterpret_cast<int*>(&inside);
  for (int place = 0; place < kPlaces; ++place) {
    if (left[place] == 0 || in[place] == 0 || --left[place] > 0) continue;
    __atomic_fetch_add(reinterpret_cast<uint64_t*>(deaths) + place, 1, __ATOMIC_SEQ_CST);
    raise(SIGKILL);
  }
}

int __real_pthread_mutex_trylock(pthread_mutex_t*);
int __wrap_pthread_mutex_trylock(pthread_mutex_t* mutex) {
  return note_lock(mutex, __real_pthread_mutex_trylock(mutex));
}

int __real_pthread_mutex_timedlock(pthread_mutex_t*, const timespec*);
int __wrap_pthread_mutex_timedlock(pthread_mutex_t* mutex, const timespec* deadline) {
  return note_lock(mutex, __real_pthread_mutex_timedlock(mutex, deadline));
}

int __real_pthread_mutex_consistent(pthread_mutex_t*);
int __wrap_pthread_mutex_consistent(pthread_mutex_t* mutex) {
  inside[kInRecovery] = 1;
  return __real_pthread_mutex_consistent(mutex);
}

int __real_fallocate(int, int, off_t, off_t);
int __wrap_fallocate(int fd, int mode, off_t offset, off_t size) {
  inside[kInGrowth] = 1;
  return __real_fallocate(fd, mode, offset, size);
}

int __real_pthread_mutex_unlock(pthread_mutex_t*);
int __wrap_pthread_mutex_unlock(pthread_mutex_t* mutex) {
  if (inside[kInLock] > 0 && locks[inside[kInLock] - 1] == mutex) {
    --inside[kInLock];
    inside[kInGrowth] = inside[kInRecovery] = 0;
  }
  return __real_pthread_mutex_unlock(mutex);
}
}
// NOLINTEND

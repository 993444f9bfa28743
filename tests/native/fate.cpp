#include "fate.h"

#include <pthread.h>
#include <sys/types.h>

#include <cerrno>
#include <csignal>

std::array<std::atomic<uint64_t>, kPlaces>* deaths;

namespace {

struct Doom {
  Place place;
  uint64_t steps_left;
};

Doom in_recovery;
Doom elsewhere;
// A plain array, since the linker may pick a traced copy of any inline function.
int inside[kPlaces] = {1};  // NOLINT(modernize-avoid-c-arrays); everywhere is inside kAnywhere
// The mutexes that are not shared are taken with pthread_mutex_lock and not noted here.
std::array<pthread_mutex_t*, 2> locks;

int note_lock(pthread_mutex_t* mutex, int result) {
  if (result == 0 || result == EOWNERDEAD) locks[inside[kInLock]++] = mutex;
  return result;
}

void take_step(Doom& doom) {
  if (inside[doom.place] == 0 || --doom.steps_left > 0) return;
  __atomic_fetch_add(reinterpret_cast<uint64_t*>(deaths) + doom.place, 1, __ATOMIC_SEQ_CST);
  raise(SIGKILL);
}

}  // namespace

void doom(Place place, uint64_t steps) {
  (place == kInRecovery ? in_recovery : elsewhere) = {.place = place, .steps_left = steps};
}

void call_off_doom() { in_recovery = elsewhere = {}; }

Inside::Inside(Place place) : place_(place) { ++inside[place_]; }

Inside::~Inside() { --inside[place_]; }

// NOLINTBEGIN: the compiler and the linker dictate these names.
extern "C" {

void __sanitizer_cov_trace_pc() {
  if (in_recovery.steps_left > 0) take_step(in_recovery);
  if (elsewhere.steps_left > 0) take_step(elsewhere);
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

// Keeping the housekeeping thread out of the way of os.fork(). Python 3.12 and later count the
// process's threads there, and warn if there are two.
// Locking: the GIL, which is released while the thread ends.
#pragma once

#include "interpreter/python.h"

namespace shmpool {

void pause_housekeeping_at_forks();

}  // namespace shmpool

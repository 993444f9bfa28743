// The hook through which the sweep learns of the regions that hold Python's small objects.
// Locking: the GIL.
#pragma once

#include "interpreter/python.h"

namespace shmpool {

void follow_regions();
bool follows_regions();
// Some address in the code of the interpreter itself.
const void* interpreter_address();

}  // namespace shmpool

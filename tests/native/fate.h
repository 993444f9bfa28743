// Has this process kill itself at a chosen basic block of the pool's code.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

enum Place : uint8_t { kAnywhere, kInLock, kInGrowth, kInFork, kInRecovery, kPlaces };

// In memory that all of the soak's processes share.
extern std::array<std::atomic<uint64_t>, kPlaces>* deaths;

// Dies after `steps` more basic blocks in `place`. 0 calls it off.
void doom(Place place, uint64_t steps);
void set_forking(bool forking);

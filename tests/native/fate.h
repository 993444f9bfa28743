// Has this process kill itself at a chosen basic block of the pool's code.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

// The soak marks the places from kInFork on with `Inside`. The others are seen from the calls that
// the pool makes.
enum Place : uint8_t {
  kAnywhere,
  kInLock,
  kInGrowth,
  kInRecovery,
  kInFork,
  kInSharedHold,
  kInChannel,
  kInForeignOwner,
  kInAttachment,
  kInReservedSlot,
  kInPrivatePages,
  kInWaiting,
  kInTending,
  kPlaces
};

// In memory that all of the soak's processes share.
extern std::array<std::atomic<uint64_t>, kPlaces>* deaths;

// Dies after `steps` more basic blocks in `place`. One death in recovery and one elsewhere can be
// pending at a time.
void doom(Place place, uint64_t steps);
void call_off_doom();

class Inside {
 public:
  explicit Inside(Place place);
  Inside(const Inside&) = delete;
  Inside& operator=(const Inside&) = delete;
  ~Inside();

 private:
  Place place_;
};

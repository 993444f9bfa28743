// Senders and receivers pass blocks, fork and trim while they are killed.
// Usage: soak KILLS TRANSFERS SEED. The seed fixes each process's choices, not their interleaving.
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <csignal>
#include <deque>
#include <iostream>

#include "fate.h"
#include "support.h"

namespace {

struct Message {
  Handle handle;
  uint64_t seed;
};

struct Counts {
  std::array<std::atomic<uint64_t>, kPlaces> deaths;
  std::atomic<uint64_t> transfers, stale, forks;
};

constexpr int kActors = 4;
constexpr int kPatienceSeconds = 20;
Counts* counts;

bool was_killed(int status) { return WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL; }

class Actor {
 public:
  Actor(Pool& pool, int socket, uint64_t seed) : pool_(pool), socket_(socket), random_(seed) {}

  // Any failed check ends the process with a status, which the supervisor takes for a failure.
  [[noreturn]] void live(bool sends, uint64_t mean_life) {
    if (random_() % 3 == 0) doom(kInRecovery, 1 + (random_() % 30000));
    const uint64_t life = random_() % (2 * mean_life);
    for (uint64_t step = 0;; ++step) {
      if (step == life) {
        const auto place = static_cast<Place>(random_() % kInRecovery);
        doom(place, 1 + (random_() % (place == kInGrowth ? 40 : 2000)));
      }
      sends ? send_one() : receive_one();
      if (random_() % 500 == 0) fork_a_reader();
      if (random_() % 200 == 0) pool_.trim();
      while (held_.size() > 8) drop_oldest();
    }
  }

 private:
  void drop_oldest() {
    CHECK(held_.front().intact());
    held_.pop_front();
  }

  void send_one() {
    const uint64_t seed = random_();
    std::vector<Block*> blocks(1 + (random_() % 3));
    for (size_t part = 0; part < blocks.size(); ++part) {
      const uint64_t size = random_() % 300 == 0 ? 3 * kMiB : random_size(random_, 12);
      blocks[part] = &held_.emplace_back(Filled::allocate(pool_, size, seed + part)).block;
    }
    const Message message{.handle = pool_.send(blocks), .seed = seed};
    CHECK(write(socket_, &message, sizeof message) == sizeof message);
  }

  void receive_one() {
    Message message{};
    CHECK(read(socket_, &message, sizeof message) == sizeof message);
    try {
      for (uint64_t seed = message.seed; Block& block : pool_.receive(message.handle)) {
        CHECK(held_.emplace_back(std::move(block), seed++).intact());
      }
      ++counts->transfers;
    } catch (const StaleHandle&) {
      ++counts->stale;
    }
    if (random_() % 100 == 0) {
      CHECK(!thrown<StaleHandle>([&] { pool_.receive(earlier_); }).empty());
      earlier_ = message.handle;
    }
  }

  // The child reads what it inherited after this process has dropped it, or died.
  void fork_a_reader() {
    set_forking(true);
    in_child([&] {
      for (int place = 0; place < kPlaces; ++place) doom(static_cast<Place>(place), 0);
      usleep(2000);
      while (!held_.empty()) drop_oldest();
      ++counts->forks;
    });
    set_forking(false);
    for (int status = 0; waitpid(-1, &status, WNOHANG) > 0;)
      CHECK(status == 0 || was_killed(status));
  }

  Pool& pool_;
  int socket_;
  std::mt19937_64 random_;
  std::deque<Filled> held_;
  Handle earlier_{};
};

// Returns the number of kills.
uint64_t supervise(Pool& pool, uint64_t least_kills, uint64_t least_transfers, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::array<int, 2> sockets{};
  CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets.data()) == 0);
  const int short_queue = 16 << 10;
  setsockopt(sockets[0], SOL_SOCKET, SO_SNDBUF, &short_queue, sizeof short_queue);
  std::array<pid_t, kActors> actors{};
  const auto start = [&](int actor) {
    actors[actor] = in_child([&, own_seed = random()] {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      Actor(pool, sockets[actor % 2], own_seed)
          .live(actor % 2 == 0, 3 * least_transfers / least_kills);
    });
  };
  for (int actor = 0; actor < kActors; ++actor) start(actor);
  uint64_t kills = 0;
  for (uint64_t seen = 0; kills < least_kills || counts->transfers < least_transfers;) {
    // The alarm goes off, and ends the soak, if transfers stop.
    if (counts->transfers > seen) alarm(kPatienceSeconds);
    seen = counts->transfers;
    usleep(random() % 2000);
    if (random() % 50 == 0) kill(actors[random() % kActors], SIGKILL);
    int status = 0;
    for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
      const auto actor = std::ranges::find(actors, pid) - actors.begin();
      CHECK(was_killed(status) || (actor == kActors && status == 0));
      if (actor == kActors) continue;
      ++kills;
      start(static_cast<int>(actor));
    }
  }
  for (const pid_t actor : actors) kill(actor, SIGKILL);
  for (int status = 0; wait(&status) > 0;) CHECK(status == 0 || was_killed(status));
  return kills;
}

}  // namespace

int main(int count, char** arguments) {
  CHECK(count == 4);
  counts = static_cast<Counts*>(
      mmap(nullptr, sizeof(Counts), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  deaths = &counts->deaths;
  prctl(PR_SET_CHILD_SUBREAPER, 1);  // to hear of readers whose parent was killed
  alarm(kPatienceSeconds);
  const auto pool = new_pool(2 * kMiB);
  const Filled kept = Filled::allocate(*pool, 1000, 1);

  const uint64_t kills = supervise(*pool, std::stoull(arguments[1]), std::stoull(arguments[2]),
                                   std::stoull(arguments[3]));

  pool->trim();
  pool->check_invariants();
  const Stats stats = pool->stats();
  CHECK(kept.intact() && stats.used_bytes == 1000 && stats.reserved_bytes == 2 * kMiB);
  struct stat file{};
  CHECK(fstat(pool->fd(), &file) == 0 && std::cmp_less(file.st_blocks * 512, 4 * kMiB));
  for (const auto& died_there : counts->deaths) CHECK(died_there > 0);
  std::cout << counts->transfers << " transfers, " << counts->forks << " forks, " << counts->stale
            << " handles of dead senders refused\n"
            << kills << " kills: " << counts->deaths[kInLock] << " inside a lock, "
            << counts->deaths[kInGrowth] << " in growth or trim, " << counts->deaths[kInRecovery]
            << " in recovery, " << counts->deaths[kInFork]
            << " in a fork handler, the rest anywhere\n"
            << "no wrong byte, no hang; used_bytes is back at its start\n";
}

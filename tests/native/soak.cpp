// Senders and receivers pass blocks through two pools, in every way that a block can be held, while
// they are killed.
// Usage: soak KILLS TRANSFERS SEED. The seed fixes each process's choices, not their interleaving.
#include <sys/prctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <deque>
#include <iostream>

#include "fate.h"
#include "support.h"

namespace {

constexpr int kActors = 4;
constexpr int kPatienceSeconds = 30;
constexpr uint64_t kKillsInARound = 250;
constexpr uint64_t kMaxSize = 1024 * kMiB;

enum PoolName : uint8_t { kBatches, kSharing };

struct Message {
  PoolName pool;
  Handle handle;
  std::array<uint64_t, 3> seeds;
  bool dies_with_sender;
  // If its count is not 0, this is a message of the sharing pool that holds the owner of `handle`.
  Handle channel;
};

struct Counts {
  std::array<std::atomic<uint64_t>, kPlaces> deaths;
  std::atomic<uint64_t> transfers, stale, forks, channels, waits;
};

// What the processes of one round inherit.
struct Stage {
  std::array<std::shared_ptr<Pool>, 2> pools;
  Counts& counts;
  Owner queue;  // the channel that stands for the sockets
  std::array<int, 2> sockets;
};

bool was_killed(int status) { return WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL; }

class Actor {
 public:
  Actor(const Stage& stage, bool sends, uint64_t seed)
      : stage_(stage), sends_(sends), random_(seed) {}

  [[noreturn]] void live(uint64_t mean_life) {
    if (one_in(4)) doom(kInRecovery, 1 + (random_() % 60000));
    const uint64_t life = random_() % (2 * mean_life);
    auto place = static_cast<Place>(random_() % kPlaces);
    if (place == kInRecovery) place = kInLock;  // which gives the next process a recovery to die in
    for (uint64_t step = 0;; ++step) {
      // The count runs on over several visits, so every part of a place gets its share of deaths.
      if (step == life) doom(place, 1 + (random_() % (place == kInGrowth ? 200 : 5000)));
      sends_ ? send_one() : receive_one();
      if (step >= life) visit(place);
      if (one_in(40)) visit(static_cast<Place>(random_() % kPlaces));
      while (held_.size() > 8) drop_oldest();
    }
  }

 private:
  bool one_in(uint64_t count) { return random_() % count == 0; }
  [[nodiscard]] Pool& pool(PoolName name) const { return *stage_.pools[name]; }
  PoolName any_pool() { return one_in(2) ? kBatches : kSharing; }

  void visit(Place place) {
    if (place == kInGrowth) grow_and_trim();
    if (place == kInFork) fork_a_reader([] {});
    if (place == kInSharedHold) hold_in_several_ways();
    if (place == kInChannel) use_a_channel();
    if (place == kInForeignOwner) abandon_a_batch_on_a_channel();
    if (place == kInAttachment) attach_again();
    if (place == kInReservedSlot) reserve_a_slot();
    if (place == kInPrivatePages) use_private_pages();
    if (place == kInWaiting) wait_for_room();
    if (place == kInTending) release_idle();
  }

  void drop_oldest() {
    CHECK(held_.front().intact());
    held_.pop_front();
  }

  Filled make(PoolName name) {
    return Filled::allocate(pool(name), one_in(300) ? 3 * kMiB : random_size(random_, 12),
                            random_());
  }

  void keep(const Block& block, uint64_t seed) { CHECK(held_.emplace_back(block, seed).intact()); }

  // A message has new blocks, or blocks that earlier messages have too.
  void send_one() {
    Message message{};
    message.pool = any_pool();
    std::vector<const Block*> blocks(1 + (random_() % 3));
    for (size_t part = 0; part < blocks.size(); ++part) {
      const Filled* filled = held_.empty() ? nullptr : &held_[random_() % held_.size()];
      if (filled == nullptr || filled->block.pool() != stage_.pools[message.pool] || one_in(2))
        filled = &held_.emplace_back(make(message.pool));
      blocks[part] = &filled->block;
      message.seeds[part] = filled->seed;
    }
    if (one_in(10)) {
      const Inside inside(kInChannel);
      const Block channel = pool(kSharing).open_channel();
      message.handle = pool(message.pool).send(blocks, owner_of(channel));
      message.channel = send(channel, stage_.queue);
    } else {
      message.dies_with_sender = one_in(2);
      const auto owner = message.dies_with_sender ? std::nullopt : std::optional(stage_.queue);
      message.handle = pool(message.pool).send(blocks, owner);
    }
    CHECK(write(stage_.sockets[0], &message, sizeof message) == sizeof message);
  }

  void receive_one() {
    Message message{};
    CHECK(read(stage_.sockets[1], &message, sizeof message) == sizeof message);
    if (message.channel.count == 0) {
      open(message);
      return;
    }
    const Inside inside(kInChannel);
    const Block channel = receive(pool(kSharing), message.channel);
    ++stage_.counts.channels;
    if (one_in(20)) {
      fork_a_reader([&] { open(message); });
    } else if (!one_in(4)) {
      open(message);
    }
  }

  void open(const Message& message) {
    try {
      for (size_t part = 0; const Block& block : pool(message.pool).receive(message.handle))
        keep(block, message.seeds[part++]);
      ++stage_.counts.transfers;
    } catch (const StaleHandle&) {
      CHECK(message.dies_with_sender);
      ++stage_.counts.stale;
    }
    if (one_in(100)) {
      CHECK(is_stale(pool(earlier_.pool), earlier_.handle));
      earlier_ = message;
    }
  }

  void grow_and_trim() {
    const PoolName name = any_pool();
    if (one_in(2))
      CHECK(Filled::allocate(pool(name), random_size(random_, 22), random_()).intact());
    pool(name).trim();
  }

  // The child reads what it inherited after this process has dropped it, or died.
  void fork_a_reader(const std::function<void()>& action) {
    {
      const Inside inside(kInFork);
      in_child([&] {
        call_off_doom();
        usleep(2000);
        action();
        while (!held_.empty()) drop_oldest();
        ++stage_.counts.forks;
      });
    }
    for (int status = 0; waitpid(-1, &status, WNOHANG) > 0;)
      CHECK(status == 0 || was_killed(status));
  }

  void hold_in_several_ways() {
    if (held_.empty()) return;
    const Inside inside(kInSharedHold);
    const std::shared_ptr<Pool> home = held_.front().block.pool();
    const uint64_t seed = held_.front().seed;
    const std::array twice{&held_.front().block, &held_.front().block};
    const std::array handles{home->send(twice), home->send(twice)};
    drop_oldest();
    home->receive(handles[0]);
    for (const Block& block : home->receive(handles[1])) keep(block, seed);
  }

  // One channel holds another, which holds a block. It is read, discarded or dropped.
  void use_a_channel() {
    const Filled filled = make(kSharing);
    const Inside inside(kInChannel);
    const Block outer = pool(kSharing).open_channel();
    std::optional<Block> inner = pool(kSharing).open_channel();
    const Handle block = send(filled.block, owner_of(*inner));
    const Handle channel = send(*inner, owner_of(outer));
    inner.reset();
    if (one_in(3)) return;
    const bool discards = one_in(2);
    if (discards) pool(kSharing).discard_messages(owner_of(outer));
    pool(kSharing).reap();
    if (discards) {
      CHECK(is_stale(pool(kSharing), block));
      return;
    }
    inner.emplace(receive(pool(kSharing), channel));
    keep(receive(pool(kSharing), block), filled.seed);
  }

  void abandon_a_batch_on_a_channel() {
    const Filled filled = make(kBatches);
    const Inside inside(kInForeignOwner);
    std::optional<Block> channel = pool(kSharing).open_channel();
    const std::array handles{send(filled.block, owner_of(*channel)),
                             send(filled.block, owner_of(*channel))};
    pool(kBatches).reap();
    keep(receive(pool(kBatches), handles[0]), filled.seed);
    channel.reset();
    pool(kBatches).reap();
    CHECK(is_stale(pool(kBatches), handles[1]));
  }

  // The new member stays attached for as long as its block is held.
  void attach_again() {
    const Filled filled = make(any_pool());
    const Inside inside(kInAttachment);
    keep(receive(*new_member(*filled.block.pool()), send(filled.block)), filled.seed);
  }

  void reserve_a_slot() {
    const Filled filled = make(any_pool());
    const Inside inside(kInReservedSlot);
    const Pool::ProcessSlot slot = pool(kSharing).reserve_slot();
    const Handle handle = send(filled.block, slot.owner);
    filled.block.pool()->reap();
    if (one_in(2)) keep(receive(*filled.block.pool(), handle), filled.seed);
  }

  void use_private_pages() {
    const uint64_t size = Heap::kLargeBlock + random_size(random_, 16);
    std::optional<Filled> filled = Filled::allocate(pool(kBatches), size, random_());
    const Inside inside(kInPrivatePages);
    filled->block.make_private();
    const bool forks = one_in(3);
    if (forks) {
      fork_a_reader([&] {
        CHECK(filled->intact());
        filled->fill(random_());
        filled.reset();
        CHECK(arrives_intact(pool(kBatches), size));
      });
      CHECK(filled->intact());
      filled->fill(~filled->seed);
    }
    CHECK(filled->block.make_shared() == !forks);
    // Once it is shared again it may be sent on, and others must see what this process wrote.
    if (!forks) keep(filled->block, filled->seed);
    filled.reset();
  }

  // As a worker does, holding nothing. It asks for ever less room to spare, so the wait ends.
  void wait_for_room() {
    const uint64_t size = random_size(random_, 19);
    const Inside inside(kInWaiting);
    for (uint64_t most_used = kMiB / 16;; most_used = std::min(4 * most_used, kMaxSize)) {
      if (const auto block = pool(kBatches).allocate_ahead(size, kMaxSize - most_used)) {
        held_.emplace_back(*block, 0).fill(random_());
        return;
      }
      ++stage_.counts.waits;
      while (!held_.empty()) drop_oldest();
      usleep(100);
    }
  }

  void release_idle() {
    const PoolName name = any_pool();
    if (one_in(2)) pool(name).allocate(2 * kMiB);
    const Inside inside(kInTending);
    const std::string error = thrown<std::system_error>([&] { tend_now(pool(name)); });
    CHECK(error.empty() || error.starts_with("shmpool could not take the pool's lock in 0 s"));
  }

  const Stage& stage_;
  bool sends_;
  std::mt19937_64 random_;
  std::deque<Filled> held_;
  Message earlier_{};
};

// Runs actors until there have been this many more kills and this many transfers in all. Returns
// the number of kills.
uint64_t supervise(Stage stage, uint64_t least_kills, uint64_t least_transfers,
                   std::mt19937_64& random) {
  const Block queue = stage.pools[kSharing]->open_channel();
  stage.queue = owner_of(queue);
  CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, stage.sockets.data()) == 0);
  const int short_queue = 16 << 10;
  setsockopt(stage.sockets[0], SOL_SOCKET, SO_SNDBUF, &short_queue, sizeof short_queue);
  const std::atomic<uint64_t>& transfers = stage.counts.transfers;
  const uint64_t to_go = least_transfers - std::min(least_transfers, transfers.load());
  std::array<pid_t, kActors> actors{};
  const auto start = [&](int actor) {
    actors[actor] = in_child([&, seed = random()] {
      Actor(stage, actor % 2 == 0, seed).live(1 + (3 * to_go / least_kills));
    });
  };
  for (int actor = 0; actor < kActors; ++actor) start(actor);
  uint64_t kills = 0;
  for (uint64_t seen = 0; kills < least_kills || transfers < least_transfers;) {
    // The alarm goes off, and ends the soak, if transfers stop.
    if (transfers > seen) alarm(kPatienceSeconds);
    seen = transfers;
    usleep(random() % 2000);
    if (random() % 200 == 0) kill(actors[random() % kActors], SIGKILL);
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
  for (const int socket : stage.sockets) close(socket);
  return kills;
}

void check_nothing_is_left(Pool& pool, const Filled& kept) {
  // This changes nothing, but takes the growth lock, which repairs what a death in it left.
  pool.resize({.size = 2 * kMiB, .max_size = kMaxSize});
  const uint64_t reserved = pool.stats().reserved_bytes;
  CHECK(bytes_in_memory(pool) >= reserved + kMiB);  // the tables take over 1 MiB
  pool.trim();
  pool.check_invariants();
  const Stats stats = pool.stats();
  CHECK(kept.intact() && stats.used_bytes == kept.block.bytes().size());
  CHECK(stats.reserved_bytes == 2 * kMiB && pool.header().ledger.live_claims == 0);
  // Each chunk of the tables takes less than 2 MiB.
  CHECK(bytes_in_memory(pool) < (1 + pool.header().ledger.chunks) * 2 * kMiB);
  for (Slot slot = 1; slot < kMaxProcesses; ++slot) CHECK(pool.header().ledger.serials[slot] == 0);
}

void report(const Counts& counts, uint64_t kills) {
  constexpr std::array<const char*, kPlaces> kNames{"anywhere in the pool's code",
                                                    "inside a lock",
                                                    "in growth or trim",
                                                    "in recovery",
                                                    "in a fork handler",
                                                    "with several holds on a block",
                                                    "in the use of a channel",
                                                    "with an owner in another pool",
                                                    "while attaching",
                                                    "with a reserved slot",
                                                    "with private pages",
                                                    "while waiting for room",
                                                    "in automatic trimming"};
  std::cout << counts.transfers << " transfers, " << counts.channels << " channels sent, "
            << counts.forks << " forks, " << counts.waits << " waits, " << counts.stale
            << " handles of dead senders refused\n"
            << kills << " kills, some from outside and these at a chosen instruction:\n";
  for (int place = 0; place < kPlaces; ++place) {
    std::cout << "  " << counts.deaths[place] << ' ' << kNames[place] << '\n' << std::flush;
    CHECK(counts.deaths[place] > 0);
  }
  std::cout << "no wrong byte, no hang; used_bytes is back at its start\n";
}

}  // namespace

int main(int count, char** arguments) {
  CHECK(count == 4);
  const uint64_t least_kills = std::stoull(arguments[1]);
  const uint64_t least_transfers = std::stoull(arguments[2]);
  std::mt19937_64 random(std::stoull(arguments[3]));
  prctl(PR_SET_CHILD_SUBREAPER, 1);  // to hear of readers whose parent was killed
  alarm(kPatienceSeconds);
  const Stage stage{
      .pools = {new_pool(2 * kMiB, kMaxSize, {.idle_seconds = 0.001}),
                new_pool(2 * kMiB, kMaxSize, {.purpose = Purpose::kSharing, .idle_seconds = 0})},
      .counts = shared_with_children<Counts>(),
      .queue = {},
      .sockets = {}};
  deaths = &stage.counts.deaths;
  const std::array kept{Filled::allocate(*stage.pools[kBatches], 1000, 1),
                        Filled::allocate(*stage.pools[kSharing], 1000, 2)};
  // A message whose sender or reader died with the handle in hand stays on the queue. So each round
  // has a queue of its own, and everything must be back when that is dropped.
  const uint64_t rounds = round_up(least_kills, kKillsInARound) / kKillsInARound;
  uint64_t kills = 0;
  for (uint64_t round = 1; round <= rounds; ++round) {
    kills += supervise(stage, round_up(least_kills, rounds) / rounds,
                       least_transfers * round / rounds, random);
    for (const Filled& filled : kept) check_nothing_is_left(*filled.block.pool(), filled);
  }
  report(stage.counts, kills);
}

// Two pools of two members each, against a model that finds out from scratch what is still held.
#include <algorithm>
#include <list>
#include <set>

#include "support.h"

namespace {

class PoolModel {
 public:
  explicit PoolModel(uint64_t seed) : random_(seed) {
    // release_idle() gives back all that is free in the first pool, and nothing in the second.
    for (const int pool : {0, 1}) {
      members_[pool][0] = new_pool(kSize, kMaxSize, {.idle_seconds = pool * 1e6});
      members_[pool][1] = new_member(*members_[pool][0]);
    }
  }

  void act() {
    const uint64_t choice = random_() % 100;
    const int pool = static_cast<int>(random_() % 2);
    std::shared_ptr<Pool>& member = members_[pool][random_() % 2];
    if (choice < 16) {
      allocate(pool, *member);
    } else if (choice < 20) {
      allocate_ahead(pool, *member);
    } else if (choice < 26) {
      keep(pool, member->open_channel());
    } else if (choice < 30 && !held_.empty()) {
      held_.push_back(*any_of(held_));
    } else if (choice < 60 && !held_.empty()) {
      const auto dropped = any_of(held_);
      CHECK(dropped->intact());
      held_.erase(dropped);
    } else if (choice < 78) {
      send_some(pool, *member);
    } else if (choice < 90 && !unread_.empty()) {
      receive_one();
    } else if (choice < 92 && !unread_.empty()) {
      discard(*any_of(unread_));
    } else if (choice < 95 && !spent_.empty()) {
      const Message& message = *any_of(spent_);
      CHECK(is_stale(*members_[message.pool][0], message.handle));
    } else if (choice < 99) {
      give_back(pool, *member);
    } else if (member == members_[pool][1]) {  // without its creator, a pool would not keep kSize
      held_.remove_if([&](const Filled& filled) { return filled.block.pool() == member; });
      member = new_member(*member);
    }
    forget_the_unreachable();
    // Not always, so that the next steps also meet what has not been reaped yet.
    if (random_() % 4 == 0) compare();
  }

 private:
  static constexpr uint64_t kSize = kMiB;
  static constexpr uint64_t kMaxSize = (6 * kMiB) + 1000;

  // A block or a channel. The seed of its contents is its name.
  struct Item {
    int pool;
    Range range;
    std::optional<Owner> channel;
  };
  struct Message {
    int pool;
    Handle handle;
    Owner owner;
    std::vector<uint64_t> seeds;
  };

  template <typename T>
  std::list<T>::iterator any_of(std::list<T>& list) {
    return std::next(list.begin(), static_cast<int64_t>(random_() % list.size()));
  }

  void keep(int pool, const Block& block) {
    const Range range = block.range();
    CHECK(range.offset % (range.size >= 65536 ? os::page_size() : 64) == 0);
    const uint64_t into_slab = reinterpret_cast<uintptr_t>(block.bytes().data()) % kSlab;
    CHECK(range.size == 0 || into_slab == range.offset % kSlab);
    items_[++last_seed_] = {.pool = pool, .range = range, .channel = {}};
    if (range.size == 0) items_[last_seed_].channel = owner_of(block);
    held_.emplace_back(block, 0).fill(last_seed_);
  }

  void allocate(int pool, Pool& member) {
    const uint64_t size = random_size(random_, 23);
    const auto refusal = [&] {
      return thrown<Shortage>([&] { keep(pool, member.allocate(size)); });
    };
    if (refusal().empty()) return;
    compare();
    const std::string limit = refusal();
    CHECK(limit.empty() || (limit == "max_size" && might_not_fit(pool, size)));
  }

  void allocate_ahead(int pool, Pool& member) {
    compare();
    const uint64_t size = random_size(random_, 22);
    const uint64_t spare = random_() % kMaxSize;
    const bool leaves_room = used(pool) + size + spare <= kMaxSize;
    const std::optional<Block> block = member.allocate_ahead(size, spare);
    CHECK(block ? leaves_room : !leaves_room || might_not_fit(pool, size));
    if (block) keep(pool, *block);
  }

  // A channel travels only on an older one. Channels that hold each other are never taken back.
  void send_some(int pool, Pool& member) {
    std::optional<Owner> owner;
    uint64_t oldest = 0;
    for (const auto& [seed, item] : items_) {
      if (!item.channel || random_() % 3 != 0) continue;
      owner = item.channel;
      oldest = seed;
    }
    if (random_() % 10 == 0) owner = members_[1 - pool][0]->this_process();
    std::vector<const Block*> blocks;
    std::vector<uint64_t> seeds;
    for (const Filled& filled : held_) {
      if (filled.block.pool().get() != &member || random_() % 3 == 0 || seeds.size() == 3) continue;
      if (filled.block.bytes().empty() && filled.seed <= oldest) continue;
      blocks.push_back(&filled.block);
      seeds.push_back(filled.seed);
    }
    if (blocks.empty()) return;
    unread_.push_back({.pool = pool,
                       .handle = member.send(blocks, owner),
                       .owner = owner.value_or(member.this_process()),
                       .seeds = seeds});
  }

  void receive_one() {
    const auto message = any_of(unread_);
    const auto blocks = members_[message->pool][random_() % 2]->receive(message->handle);
    CHECK(blocks.size() == message->seeds.size());
    for (auto seed = message->seeds.begin(); const Block& block : blocks) {
      const Item& item = items_.at(*seed);
      CHECK(block.bytes().size() == item.range.size);
      CHECK(!item.channel || owner_of(block) == item.channel);
      CHECK(held_.emplace_back(block, *seed++).intact());
    }
    spent_.splice(spent_.end(), unread_, message);
  }

  void discard(const Message& like) {
    members_[like.pool][0]->discard_messages(like.owner);
    end_messages([pool = like.pool, owner = like.owner](const Message& message) {
      return message.pool == pool && message.owner == owner;
    });
  }

  void give_back(int pool, Pool& member) {
    compare();
    const uint64_t before = member.header().reserved_bytes;
    const bool tends = random_() % 2 == 0;
    tends ? tend_now(member) : member.trim();
    const uint64_t least = std::min(before, std::max(kSize, pinned(pool)));
    CHECK(member.header().reserved_bytes == (tends && pool == 1 ? before : least));
    for (const Filled& filled : held_) CHECK(filled.intact());
  }

  bool end_messages(const std::function<bool(const Message&)>& ends) {
    std::ranges::copy_if(unread_, std::back_inserter(unreaped_), ends);
    return unread_.remove_if(ends) > 0;
  }

  void forget_the_unreachable() {
    for (bool changed = true; changed;) {
      std::set<uint64_t> live;
      for (const Filled& filled : held_) live.insert(filled.seed);
      for (const Message& message : unread_)
        live.insert(message.seeds.begin(), message.seeds.end());
      std::erase_if(items_, [&](const auto& item) { return !live.contains(item.first); });
      std::set<Owner> owners;
      for (const auto& [seed, item] : items_) owners.insert(item.channel.value_or(Owner{}));
      for (const auto& pool : members_)
        owners.insert({pool[0]->this_process(), pool[1]->this_process()});
      changed =
          end_messages([&](const Message& message) { return !owners.contains(message.owner); });
    }
  }

  [[nodiscard]] uint64_t used(int pool) const {
    uint64_t total = 0;
    for (const auto& [seed, item] : items_) total += item.pool == pool ? item.range.size : 0;
    return total;
  }

  // The bytes of the pages that live blocks touch.
  [[nodiscard]] uint64_t pinned(int pool) const {
    const uint64_t page = os::page_size();
    std::set<uint64_t> pages;
    for (const auto& [seed, item] : items_) {
      if (item.pool != pool) continue;
      for (uint64_t at = item.range.offset / page * page; at < item.range.end(); at += page)
        pages.insert(at);
    }
    return pages.size() * page;
  }

  [[nodiscard]] bool might_not_fit(int pool, uint64_t size) const {
    return pinned(pool) + size + (2 * os::page_size()) > kMaxSize;
  }

  void compare() {
    // What one pool takes back can end messages in the other.
    for (uint64_t claims = UINT64_MAX, before = 0; claims != before;) {
      before = std::exchange(claims, 0);
      for (const auto& pool : members_) {
        pool[0]->reap();
        claims += pool[0]->header().ledger.live_claims;
      }
    }
    for (const Message& message : unreaped_)
      CHECK(is_stale(*members_[message.pool][1], message.handle));
    spent_.splice(spent_.end(), unreaped_);
    for (const int pool : {0, 1}) {
      Pool& member = *members_[pool][random_() % 2];
      const Stats stats = member.stats();
      uint64_t blocks = 0;
      for (const auto& [seed, item] : items_) blocks += item.pool == pool && !item.channel ? 1 : 0;
      CHECK(stats.live_blocks == blocks && stats.used_bytes == used(pool));
      CHECK(stats.reserved_bytes >= kSize && stats.reserved_bytes <= kMaxSize);
      CHECK(bytes_in_memory(member) >= stats.reserved_bytes + kMiB);  // the tables take over 1 MiB
      CHECK(bytes_in_memory(member) <= stats.reserved_bytes + (2 * kMiB));
      if (random_() % 8 == 0) member.check_invariants();
    }
  }

  std::mt19937_64 random_;
  std::array<std::array<std::shared_ptr<Pool>, 2>, 2> members_;
  uint64_t last_seed_ = 0;
  std::map<uint64_t, Item> items_;
  std::list<Filled> held_;
  std::list<Message> unread_, unreaped_, spent_;
};

}  // namespace

TEST(pool_counts_and_contents_follow_the_model) {
  for (uint64_t seed = 0; seed < 3; ++seed) {
    PoolModel model(seed);
    for (int step = 0; step < 1500; ++step) model.act();
  }
}

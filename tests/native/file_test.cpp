// Files that are not pools, or not whole ones, and the look at a pool from outside.
#include <algorithm>
#include <cstddef>

#include "pool/reading.h"
#include "support.h"

namespace {

template <typename T>
void overwrite(int fd, uint64_t offset, const T& value) {
  CHECK(pwrite(fd, &value, sizeof value, static_cast<off_t>(offset)) == sizeof value);
}

// Attaching and looking must give the same reason.
std::string why_foreign(int fd) {
  const std::string reason = thrown<ForeignFile>([&] { PoolReading::take(getpid(), fd); });
  CHECK(reason == thrown<ForeignFile>(
                      [&] { Pool::attach(Headroom(), os::File::of_process(getpid(), fd, true)); }));
  return reason;
}

}  // namespace

TEST(file_that_is_not_a_pool_of_this_release_is_refused) {
  std::array<int, 2> ends{};
  CHECK(pipe(ends.data()) == 0);
  CHECK(why_foreign(ends[0]).ends_with("is not a pool"));
  CHECK(why_foreign(os::File::in_memory("empty").fd()).ends_with("is not a pool"));

  const auto pool = new_pool(kMiB);
  const int fd = pool->file().fd();
  CHECK(why_foreign(fd).empty());
  overwrite(fd, offsetof(Layout, version), uint64_t{999});
  CHECK(why_foreign(fd).starts_with("the pool has layout version 999, and this release"));
  overwrite(fd, offsetof(Layout, magic), Layout::kMagic + 1);
  CHECK(why_foreign(fd).ends_with("is not a pool"));
}

TEST(snapshot_shows_who_holds_what_with_no_lock_and_no_new_page) {
  const auto pool = new_pool(kMiB, 8 * kMiB);
  const auto member = new_member(*pool);
  const Block both = pool->allocate(100);
  const std::array held{receive(*member, send(both)), member->allocate(20)};
  send(pool->allocate(3));
  std::optional<Block> unswept = pool->allocate(4000);
  const Pool::ProcessSlot nobody = pool->reserve_slot();
  unswept.reset();
  const uint64_t before = bytes_in_memory(*pool);
  CHECK(pool->header().table_lock.try_lock() == os::Locked::kYes);
  const PoolReading reading = PoolReading::take(getpid(), pool->file().fd());
  pool->header().table_lock.unlock();
  CHECK(reading.for_batches && reading.max_size == 8 * kMiB);
  CHECK(reading.reserved_bytes == kMiB && reading.used_bytes == 123);
  CHECK(reading.members.size() == 2 && reading.members[1].pid == getpid());
  CHECK(reading.members[0].is_creator && reading.members[0].held_bytes == 100);
  CHECK(!reading.members[1].is_creator && reading.members[1].held_bytes == 120);
  CHECK(bytes_in_memory(*pool) == before);
}

TEST(snapshot_of_a_damaged_file_gives_figures_or_an_error) {
  const auto pool = new_pool(kMiB);
  const Block held = pool->allocate(100);
  const Layout layout = pool->header().layout;
  std::vector<std::byte> tables(layout.chunks_at + sizeof(Ledger::Chunk));
  CHECK(pool->file().read_at(0, tables));
  const os::File copy = os::File::in_memory("copy");
  const os::File member = copy.reopen();
  member.lock_byte(0);
  const auto error_after = [&](const std::function<void()>& damage) {
    CHECK(std::cmp_equal(pwrite(copy.fd(), tables.data(), tables.size(), 0), tables.size()));
    damage();
    return thrown<ForeignFile>([&] { PoolReading::take(getpid(), copy.fd()); });
  };
  CHECK(error_after([] {}).empty());
  for (const uint64_t size : {sizeof(Layout), sizeof(Header), tables.size() - 1}) {
    const auto cut = [&] { CHECK(ftruncate(copy.fd(), static_cast<off_t>(size)) == 0); };
    CHECK(error_after(cut).ends_with("damaged"));
  }
  for (const uint64_t at : {offsetof(Layout, chunks_at), offsetof(Header, ledger.chunks)}) {
    for (const uint64_t wild : {UINT64_MAX, uint64_t{INT64_MAX}, uint64_t{INT32_MAX}})
      CHECK(error_after([&] { overwrite(copy.fd(), at, wild); }).ends_with("damaged"));
  }
  // Noise in all but the two numbers that say where the tables are and how long.
  std::mt19937_64 random(1);
  const uint64_t noise_at = offsetof(Header, ledger.slots);
  for (uint64_t at = noise_at; at < tables.size(); ++at)
    tables[at] = static_cast<std::byte>(random());
  CHECK(error_after([&] { overwrite(copy.fd(), offsetof(Header, members), 1); }).empty());
}

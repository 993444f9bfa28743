// The pool across forks and deaths.
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <vector>

#include "support.h"

namespace {

std::vector<int> pool_descriptors() {
  std::vector<int> found;
  for (const auto& link : std::filesystem::directory_iterator("/proc/self/fd")) {
    if (read_symlink(link).string().starts_with("/memfd:shmpool")) {
      found.push_back(std::stoi(link.path().filename()));
    }
  }
  return found;
}

void overwrite_free_memory(Pool& pool) { Filled::allocate(pool, kMiB, 99); }

// Forks a child that checks `filled` only after the parent has dropped it and reused the pool.
void outlive_parents_hold(Pool& pool, const std::function<void()>& then_in_child) {
  std::optional<Filled> filled = Filled::allocate(pool, kMiB, 1);
  Signal reused;
  const pid_t child = in_child([&] {
    reused.await();
    CHECK(filled->intact());
    then_in_child();
  });
  filled.reset();
  overwrite_free_memory(pool);
  reused.give();
  CHECK(succeeded(child));
}

}  // namespace

TEST(forked_child_keeps_a_block_that_the_parent_drops) {
  const auto pool = new_pool(kMiB);
  outlive_parents_hold(*pool, [] {});
  CHECK(pool->stats().used_bytes == 0);
}

TEST(parent_keeps_a_block_that_the_child_drops) {
  const auto pool = new_pool(kMiB);
  std::optional<Filled> filled = Filled::allocate(*pool, kMiB, 1);
  CHECK(succeeded(in_child([&] {
    filled.reset();
    overwrite_free_memory(*pool);
  })));
  CHECK(filled->intact());
}

TEST(no_write_to_a_private_block_crosses_a_fork) {
  const auto pool = new_pool(kMiB, kMiB);
  std::optional<Filled> filled = Filled::allocate(*pool, kMiB, 1);
  filled->block.make_private();
  const auto wipe = [&] { std::ranges::fill(filled->block.bytes(), std::byte{}); };
  CHECK(succeeded(in_child(wipe)) && filled->intact());
  Signal dropped;
  const pid_t child = in_child([&] {
    dropped.await();
    CHECK(filled->intact());
    wipe();
    filled.reset();
    CHECK(arrives_intact(*pool, kMiB));  // in the same pages, which must be shared again
  });
  wipe();
  filled.reset();
  dropped.give();
  CHECK(succeeded(child) && arrives_intact(*pool, kMiB));
}

TEST(vacant_row_that_a_dying_process_still_locks_is_passed_over) {
  const auto pool = new_pool(kMiB);
  const os::File dying = os::File::duplicate(pool->fd()).reopen();
  dying.lock_byte(1);
  CHECK(succeeded(in_child([&] { CHECK(Filled::allocate(*pool, 100, 1).intact()); })));
  CHECK(arrives_intact(*pool, 100));
}

TEST(child_past_the_process_limit_keeps_its_blocks_and_is_told_why) {
  rlimit limit{};
  CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
  limit.rlim_cur = limit.rlim_max;
  CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
  limit = {.rlim_cur = 64 * kMiB, .rlim_max = 64 * kMiB};  // so that a thousand mappings fit
  CHECK(setrlimit(RLIMIT_FSIZE, &limit) == 0);
  std::vector members{new_pool(kMiB)};
  const auto join = [&] { members.push_back(Pool::attach(Headroom(), members[0]->fd())); };
  CHECK(thrown<Shortage>([&] {
          while (true) join();
        }) == "processes");
  CHECK(members.size() == kMaxProcesses);
  // Copies of the descriptors keep the rows alive without a thousand fork handlers.
  for (const int fd : pool_descriptors()) CHECK(dup(fd) >= 0);
  members.resize(1);
  Pool& pool = *members[0];
  outlive_parents_hold(pool,
                       [&] { CHECK(thrown<Shortage>([&] { pool.allocate(1); }) == "processes"); });
}

TEST(unread_message_comes_back_when_its_sender_dies) {
  const auto pool = new_pool(kMiB);
  auto* handle = static_cast<Handle*>(
      mmap(nullptr, sizeof(Handle), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  Signal sent;
  const pid_t child = in_child([&] {
    {
      Block block = pool->allocate(kMiB);
      *handle = send(*pool, block);
    }
    sent.give();
    sleep(10);  // not for ever, in case a failed check ends the parent first
  });
  sent.await();
  CHECK(pool->stats().used_bytes == kMiB);
  kill(child, SIGKILL);
  CHECK(!succeeded(child) && pool->stats().used_bytes == 0);
  CHECK(!thrown<StaleHandle>([&] { pool->receive(*handle); }).empty());
}

TEST(child_that_closes_its_descriptors_cannot_release_anothers_hold) {
  const auto pool = new_pool(kMiB);
  Signal closed;
  Signal row_reused;
  std::optional<Filled> inherited = Filled::allocate(*pool, kMiB, 1);
  const pid_t child = in_child([&] {
    for (const int fd : pool_descriptors()) close(fd);
    closed.give();
    row_reused.await();
    inherited.reset();
    CHECK(
        thrown<std::runtime_error>([&] { pool->allocate(1); }).starts_with("this process closed"));
  });
  closed.await();
  inherited.reset();
  const auto heir = Pool::attach(Headroom(), pool->fd());
  const Filled heirs = Filled::allocate(*heir, kMiB, 2);
  row_reused.give();
  CHECK(succeeded(child));
  overwrite_free_memory(*pool);
  CHECK(heirs.intact());
}

TEST(lock_of_a_stopped_process_gives_an_error_and_not_a_hang) {
  auto* mutex = static_cast<os::RobustMutex*>(mmap(
      nullptr, sizeof(os::RobustMutex), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  constexpr std::chrono::seconds kPatience(1);
  mutex->init();
  Signal locked;
  const pid_t child = in_child([&] {
    mutex->lock(kPatience);
    locked.give();
    raise(SIGSTOP);
  });
  locked.await();
  CHECK(thrown<std::system_error>([&] { mutex->lock(kPatience); }).find("is stopped") !=
        std::string::npos);
  kill(child, SIGKILL);
  CHECK(!succeeded(child) && mutex->lock(kPatience));
}

// The pool across forks and deaths.
#include <fcntl.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <vector>

#include "pool/locks.h"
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

// Returns a child that has run `action` and is now stopped.
pid_t stopped_after(const std::function<void()>& action) {
  const pid_t child = in_child([&] {
    action();
    raise(SIGSTOP);
  });
  int status = 0;
  CHECK(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
  return child;
}

void kill_and_wait(pid_t child) { CHECK(kill(child, SIGKILL) == 0 && !succeeded(child)); }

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
  CHECK(!filled->block.make_shared());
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

TEST(vacant_slot_that_a_dying_process_still_locks_is_passed_over) {
  const auto pool = new_pool(kMiB);
  const os::File dying = pool->file().reopen();
  dying.lock_byte(1);
  CHECK(succeeded(in_child([&] { CHECK(Filled::allocate(*pool, 100, 1).intact()); })));
  CHECK(arrives_intact(*pool, 100));
}

TEST(child_past_the_process_limit_keeps_its_blocks_and_is_told_why) {
  const auto pool = new_pool(kMiB);
  // One description that locks the bytes of all but three slots is quicker than a thousand.
  const os::File crowd = pool->file().reopen();
  for (Slot slot = 1; slot < kMaxProcesses - 2; ++slot) crowd.lock_byte(slot);
  const std::array last{new_member(*pool), new_member(*pool)};
  CHECK(last[1]->this_process().id == kMaxProcesses - 1);
  CHECK(thrown<Shortage>([&] { new_member(*pool); }) == "processes");
  outlive_parents_hold(*pool,
                       [&] { CHECK(thrown<Shortage>([&] { pool->allocate(1); }) == "processes"); });
}

TEST(private_block_that_is_shared_again_stays_shared_across_a_fork) {
  const auto pool = new_pool(kMiB);
  Filled filled = Filled::allocate(*pool, kMiB, 1);
  CHECK(!filled.block.make_shared());
  filled.block.make_private();
  CHECK(filled.block.make_shared());
  CHECK(succeeded(in_child([&] { filled.fill(2); })));
  CHECK(Filled(filled.block, 2).intact());
}

TEST(unread_message_comes_back_when_its_sender_dies) {
  const auto pool = new_pool(kMiB);
  auto& handle = shared_with_children<Handle>();
  const pid_t child = stopped_after([&] { handle = send(pool->allocate(kMiB)); });
  CHECK(pool->stats().used_bytes == kMiB);
  kill_and_wait(child);
  CHECK(pool->stats().used_bytes == 0 && is_stale(*pool, handle));
}

TEST(message_on_a_channel_outlives_its_sender_until_the_last_holder_of_the_channel_dies) {
  const auto pool = new_pool(kMiB);
  const auto other = new_pool(0);
  auto& handles = shared_with_children<std::array<Handle, 2>>();
  for (const auto& home : {pool, other}) {
    std::optional<Block> channel = home->open_channel();
    kill_and_wait(stopped_after([&] {
      for (Handle& handle : handles)
        handle = send(Filled::allocate(*pool, 100, 1).block, owner_of(*channel));
    }));
    const pid_t reader = stopped_after([] {});
    channel.reset();
    CHECK(pool->stats().used_bytes == 200);
    CHECK(Filled(receive(*pool, handles[0]), 1).intact());
    kill_and_wait(reader);
    CHECK(pool->stats().used_bytes == 0 && is_stale(*pool, handles[1]));
  }
}

TEST(reserved_slot_and_its_messages_live_by_its_descriptor) {
  const auto pool = new_pool(kMiB);
  std::optional<Pool::ProcessSlot> slot = pool->reserve_slot();
  const Owner owner = slot->owner;
  const Handle handle = send(pool->allocate(100), owner);
  // Like a spawned child, it is left with nothing but the descriptor.
  const pid_t child = in_child([&] {
    CHECK(fcntl(slot->lock.fd(), F_SETFD, 0) == 0);
    execlp("sh", "sh", "-c", "kill -STOP $$", nullptr);
  });
  CHECK(waitpid(child, nullptr, WUNTRACED) == child);
  CHECK(close(slot->lock.release()) == 0);
  CHECK(pool->stats().used_bytes == 100 && pool->process_lives(owner));
  kill_and_wait(child);
  CHECK(!pool->process_lives(owner));
  CHECK(pool->stats().used_bytes == 0 && is_stale(*pool, handle));
  slot = pool->reserve_slot();
  CHECK(slot->owner.id == owner.id && !pool->process_lives(owner));
}

TEST(child_that_reuses_the_numbers_of_closed_descriptors_keeps_its_files_and_its_holds) {
  auto pool = new_pool(kMiB);
  std::optional<Filled> inherited = Filled::allocate(*pool, kMiB / 2, 1);
  std::optional<Filled> copied = Filled::allocate(*pool, kMiB / 2, 2);
  copied->block.make_private();
  Signal closed;
  Signal reused;
  const pid_t child = in_child([&] {
    const std::vector<int> numbers = pool_descriptors();
    const int own = memfd_create("own", 0);
    CHECK(numbers.size() == 2 && write(own, "mine", 4) == 4);
    for (const int fd : numbers) CHECK(dup2(own, fd) == fd);
    const auto check_and_let_go = [&] {
      CHECK(inherited->intact() && copied->intact());
      const std::string error = thrown<std::system_error>([&] { pool->allocate(4 * kMiB); });
      CHECK(error.find("this process has closed the descriptor") != std::string::npos);
      inherited.reset();
      copied.reset();
      pool.reset();
      for (const int fd : numbers) {
        std::array<char, 8> text{};
        CHECK(pread(fd, text.data(), text.size(), 0) == 4 && std::string(text.data()) == "mine");
      }
    };
    Signal child_let_go;
    const pid_t grandchild = in_child([&] {
      child_let_go.await();
      closed.give();
      reused.await();
      check_and_let_go();
    });
    closed.give();
    reused.await();
    check_and_let_go();
    child_let_go.give();
    CHECK(succeeded(grandchild));
  });
  inherited.reset();
  copied.reset();
  for (int generation = 0; generation < 2; ++generation) {
    closed.await();
    CHECK(pool->stats().live_blocks == 2);
    overwrite_free_memory(*pool);
    reused.give();
  }
  CHECK(succeeded(child) && pool->stats().used_bytes == 0);
}

// A sandbox may end a file lock with its descriptor, though the file is still mapped.
TEST(process_that_lost_its_file_lock_and_its_children_keep_off_anothers_hold) {
  const auto pool = new_pool(kMiB);
  Signal unlocked;
  Signal slot_reused;
  std::optional<Filled> inherited = Filled::allocate(*pool, kMiB, 1);
  const pid_t child = in_child([&] {
    flock everything{};
    everything.l_type = F_UNLCK;
    for (const int fd : pool_descriptors()) CHECK(fcntl(fd, F_OFD_SETLK, &everything) == 0);
    unlocked.give();
    slot_reused.await();
    const auto is_refused = [&] {
      return thrown<std::system_error>([&] { pool->allocate(1); })
          .starts_with("shmpool could not use the pool: this process closed");
    };
    CHECK(succeeded(in_child([&] { CHECK(is_refused()); })));
    inherited.reset();
    CHECK(is_refused());
  });
  unlocked.await();
  inherited.reset();
  const Filled heirs = Filled::allocate(*new_member(*pool), kMiB, 2);
  slot_reused.give();
  CHECK(succeeded(child));
  overwrite_free_memory(*pool);
  CHECK(heirs.intact());
}

TEST(pool_takes_no_standard_descriptor_when_those_are_closed) {
  const int saved = dup(STDERR_FILENO);
  for (int fd = 0; fd <= STDERR_FILENO; ++fd) close(fd);
  const auto are_closed = [] {
    return fcntl(0, F_GETFD) < 0 && fcntl(1, F_GETFD) < 0 && fcntl(2, F_GETFD) < 0;
  };
  const auto pool = new_pool(kMiB);
  const auto in_directory = new_pool(kMiB, {}, {.directory = "."});
  const auto member =
      Pool::attach(Headroom(), os::File::of_process(getpid(), pool->file().fd(), true));
  const Pool::ProcessSlot slot = pool->reserve_slot();
  const bool closed_in_child = succeeded(in_child([&] { CHECK(are_closed()); }));
  const bool closed_here = are_closed();
  dup2(saved, STDERR_FILENO);
  CHECK(closed_here && closed_in_child);
  CHECK(arrives_intact(*member, kMiB) && arrives_intact(*in_directory, kMiB));
}

TEST(fork_goes_on_and_keeps_the_holds_while_another_process_is_stopped_in_the_lock) {
  auto pool = new_pool(kMiB);
  const auto observer = new_member(*pool);
  Signal go;
  const pid_t stopped = in_child([&] {
    go.await();
    CHECK(pool->header().table_lock.try_lock() == os::Locked::kYes);
    raise(SIGSTOP);
  });
  std::optional<Filled> filled = Filled::allocate(*pool, kMiB, 1);
  go.give();
  CHECK(waitpid(stopped, nullptr, WUNTRACED) == stopped);
  Signal reused;
  const pid_t child = in_child([&] {
    reused.await();
    CHECK(filled->intact());
    // Its first use of the pool gives it a slot, and lets go of the parent's.
    overwrite_free_memory(*pool);
    overwrite_free_memory(*observer);
    CHECK(filled->intact());
  });
  kill_and_wait(stopped);
  filled.reset();
  pool.reset();
  overwrite_free_memory(*observer);
  reused.give();
  CHECK(succeeded(child) && observer->stats().used_bytes == 0);
}

TEST(lock_of_a_stopped_process_gives_an_error_and_not_a_hang) {
  auto& mutex = shared_with_children<os::RobustMutex>();
  mutex.init();
  const auto take = [&] { return acquire(mutex, std::chrono::milliseconds(100), [] {}); };
  const pid_t child = stopped_after(take);
  CHECK(thrown<std::system_error>(take).find("is stopped") != std::string::npos);
  kill_and_wait(child);
  CHECK(take());
}

TEST(pool_is_repaired_after_a_death_inside_either_lock) {
  const auto pool = new_pool(kMiB, {}, {.idle_seconds = 0});
  const Filled kept = Filled::allocate(*pool, 100, 1);
  const Handle unread = send(Filled::allocate(*pool, 100, 2).block);
  pool->allocate(4 * kMiB);
  kill_and_wait(stopped_after([&] {
    Header& header = pool->header();
    CHECK(header.growth_lock.try_lock() == os::Locked::kYes);
    CHECK(header.table_lock.try_lock() == os::Locked::kYes);
    header.ledger.used_bytes = header.ledger.live_claims = header.reserved_bytes = 2 * kMiB;
    header.ledger.heap = {};
  }));
  CHECK(pool->stats().used_bytes == 200);
  tend_now(*pool);
  CHECK(pool->stats().reserved_bytes == kMiB && bytes_in_memory(*pool) < 3 * kMiB);
  CHECK(kept.intact() && Filled(receive(*pool, unread), 2).intact());
}

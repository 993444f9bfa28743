// The housekeeping thread: its rounds, its pauses, and the end of a worker whose trainer has died.
#include "pool/housekeeping.h"

#include <atomic>
#include <fstream>

#include "support.h"

namespace {

bool comes_true(const std::function<bool()>& claim) {
  for (int tries = 0; tries < 2000 && !claim(); ++tries) usleep(10'000);
  return claim();
}

int count_threads() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "Threads:") continue;
  int count = 0;
  status >> count;
  return count;
}

// A sanitizer may start a thread of its own along with the first other one.
int threads_without_housekeeping() {
  housekeeping::start();
  return count_threads() - 1;
}

std::atomic<int> chores_done;
std::atomic<bool> chore_saw_shortage;

void count_chore(bool memory_is_short) {
  chore_saw_shortage = memory_is_short;
  ++chores_done;
}

}  // namespace

TEST(pause_leaves_no_thread_and_the_last_one_to_end_brings_it_back) {
  const int alone = threads_without_housekeeping();
  for (int round = 0; round < 300; ++round) {
    {
      const housekeeping::Pause outer;
      {
        const housekeeping::Pause inner;
        inner.wait();
        CHECK(count_threads() == alone);
      }
      housekeeping::start();
      CHECK(count_threads() == alone);
    }
    CHECK(count_threads() == alone + 1);
  }
}

TEST(idle_memory_goes_back_though_pauses_come_faster_than_rounds) {
  const auto pool = new_pool(0, {}, {.idle_seconds = 0.1});
  const Filled kept = Filled::allocate(*pool, 1000, 1);
  pool->allocate(32 * kMiB);
  housekeeping::start_if_grown();
  CHECK(comes_true([&] {
    housekeeping::Pause().wait();
    return pool->stats().reserved_bytes <= 2 * kMiB;
  }));
  CHECK(kept.intact());
}

TEST(workers_thread_goes_on_in_a_pause_and_hears_that_memory_is_short) {
  const auto pool = Pool::create(made_up_host(32768 * kMiB), {.size = 0, .max_size = {}}, {});
  housekeeping::serve(pool, pool->this_process(), count_chore);
  const housekeeping::Pause pause;
  pause.wait();
  CHECK(comes_true([] { return chores_done > 0; }) && !chore_saw_shortage);
  made_up_host(100 * kMiB);
  CHECK(comes_true([] { return chore_saw_shortage.load(); }));
}

TEST(deserted_pool_stays_attached_until_its_messages_are_read) {
  auto creator = new_pool(kMiB);
  auto reader = new_member(*creator);
  const std::weak_ptr<Pool> attached = reader;
  const Handle handle = send(Filled::allocate(*creator, 1000, 5).block, reader->this_process());
  housekeeping::keep_attached(std::move(reader));
  creator.reset();
  usleep(700'000);  // two rounds
  CHECK(!attached.expired());
  CHECK(Filled(receive(*attached.lock(), handle), 5).intact());
  CHECK(comes_true([&] { return attached.expired(); }));
}

TEST(stuck_worker_ends_after_its_trainer_and_not_before) {
  auto trainer = new_pool(kMiB);
  const Owner owner = trainer->this_process();
  auto& rounds = shared_with_children<std::atomic<int>>();
  const pid_t worker = in_child([&] {
    housekeeping::serve(trainer, owner, count_chore);
    while (true) rounds = (usleep(1000), chores_done.load());
  });
  CHECK(comes_true([&] { return rounds >= 2; }));
  trainer.reset();
  int status = -1;
  CHECK(comes_true([&] { return status == 0 || waitpid(worker, &status, WNOHANG) == worker; }));
  CHECK(status == 0);
}

// The rule for sending a collate's block uncopied: only if nothing in the worker can refer to it.
#include <thread>

#include "support.h"
#include "worker_memory/allocator.h"
#include "worker_memory/collate_blocks.h"

namespace {

void* borrow(uint64_t size = kMiB) {
  return worker_memory::allocate(size, worker_memory::Contents::kAny);
}

collate_blocks::Loan loan_at(const void* data) {
  auto loan = collate_blocks::find(data);
  if (!loan) throw std::logic_error("there is no loan at that address");
  return std::move(*loan);
}

}  // namespace

TEST(loan_is_redeemed_only_once_it_is_freed) {
  const auto pool = new_pool(8 * kMiB);
  collate_blocks::begin(pool, 0);
  void* data = borrow();
  collate_blocks::end();
  const auto loan = loan_at(data);
  CHECK(borrow() == nullptr);
  CHECK(!loan.redeem());
  std::thread([&] { CHECK(worker_memory::release(data)); }).join();
  CHECK(loan.redeem());
}

TEST(loan_that_a_fork_has_seen_is_not_redeemed) {
  const auto pool = new_pool(8 * kMiB);
  collate_blocks::begin(pool, 0);
  void* data = borrow();
  const pid_t child = fork();
  if (child == 0) std::_Exit(borrow() == nullptr ? 0 : 1);
  int status = 1;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  const auto loan = loan_at(data);
  worker_memory::release(data);
  CHECK(!loan.redeem());
}

TEST(shared_loan_lasts_until_it_is_taken_back) {
  const auto pool = new_pool(kMiB, kMiB);
  CHECK(!collate_blocks::lend(*pool, 100, kMiB, run_here));
  const auto block = collate_blocks::lend(*pool, 100, 0, run_here);
  const void* data = block ? block->bytes().data() : nullptr;
  const auto loan = loan_at(data);
  CHECK(!loan.redeem() && collate_blocks::take_back(data) && loan.redeem());
}

TEST(collate_that_keeps_its_loans_is_lent_no_more) {
  const auto pool = new_pool(0);
  collate_blocks::begin(pool, 0);
  void* kept = borrow(17 * kMiB);
  collate_blocks::begin(pool, 0);
  CHECK(kept != nullptr && borrow() == nullptr);
  worker_memory::release(kept);
  collate_blocks::begin(pool, 0);
  CHECK(worker_memory::release(borrow()));
}

#include "base/team.h"

#include <tuple>
#include <utility>

#include "base/fork.h"

namespace reloom {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kTeamPollInterval = std::chrono::milliseconds(20);
// Waking a sleeping thread takes about as long as the shortest steps do.
constexpr auto kSpin = std::chrono::microseconds(200);

template <typename Condition>
void spin_until(Condition condition) {
  const auto deadline = Clock::now() + kSpin;
  while (!condition() && Clock::now() < deadline) {
  }
}

}  // namespace

Team::Team(Runner& runner, int size)
    : runner_(&runner), size_(static_cast<size_t>(size)), at_work_(size_) {
  try {
    for (size_t member = 1; member < size_; ++member) {
      threads_.emplace_back(&Team::serve, this, member);
    }
  } catch (...) {
    disband();
    throw;
  }
}

Team::~Team() { disband(); }

void Team::disband() {
  {
    const std::scoped_lock lock(mutex_);
    disbanded_ = true;
    ++step_;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Team::for_each(size_t count, const Task& task) {
  std::unique_lock lock(mutex_);
  task_ = &task;
  count_ = count;
  next_ = 0;
  if (count > 1) ++step_;
  lock.unlock();
  if (count > 1) changed_.notify_all();
  work(0);

  const auto idle = [&] { return busy_ == 0; };
  spin_until(idle);
  lock.lock();
  changed_.wait(lock, idle);
  task_ = nullptr;
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void Team::reassign(Runner& runner, size_t at_work) {
  const std::scoped_lock lock(mutex_);
  runner_ = &runner;
  at_work_ = at_work;
  next_poll_ = {};
}

void Team::serve(size_t member) {
  for (size_t seen = 0;;) {
    const auto called = [&] { return step_ != seen; };
    spin_until(called);
    std::unique_lock lock(mutex_);
    changed_.wait(lock, called);
    if (disbanded_) return;
    seen = step_;
    if (task_ == nullptr || member >= at_work_) continue;
    ++busy_;
    lock.unlock();
    work(member);
    lock.lock();
    if (--busy_ == 0) changed_.notify_all();
  }
}

void Team::work(size_t member) {
  for (size_t index = next_++; index < count_; index = next_++) {
    try {
      if (member == 0) poll_if_due();
      (*task_)(index, member);
    } catch (...) {
      next_ = count_;
      const std::scoped_lock lock(mutex_);
      if (error_ && error_index_ < index) return;
      error_ = std::current_exception();
      error_index_ = index;
    }
  }
}

void Team::poll_if_due() {
  if (Clock::now() < next_poll_) return;
  runner_->poll();
  next_poll_ = Clock::now() + kTeamPollInterval;
}

void KeptTeam::for_each(Runner& runner, int size, size_t count, const Team::Task& task) {
  if (size <= 1) return Team(runner, size).for_each(count, task);
  const auto members = static_cast<size_t>(size);
  if (!team_ || team_->size() < members || generation_ != fork_generation()) {
    disband();
    team_ = std::make_unique<Team>(runner, size);
    generation_ = fork_generation();
  }
  team_->reassign(runner, members);
  team_->for_each(count, task);
}

void KeptTeam::disband() {
  // A forked child has none of the threads, and would wait for them forever.
  if (generation_ != fork_generation()) std::ignore = team_.release();
  team_.reset();
}

}  // namespace reloom

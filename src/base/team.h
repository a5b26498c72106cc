#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "base/runner.h"

namespace reloom {

// Threads that stay together through many short steps, for which Runner::for_each would take too
// long to start. The thread that made the team works too, and polls the runner between its tasks.
class Team {
 public:
  using Task = std::function<void(size_t index, size_t member)>;

  Team(Runner& runner, int size);
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team();

  [[nodiscard]] Runner& runner() const { return *runner_; }
  [[nodiscard]] size_t size() const { return size_; }

  // As Runner::for_each. A task may not call it.
  void for_each(size_t count, const Task& task);

 private:
  friend class KeptTeam;

  void reassign(Runner& runner, size_t at_work);
  void serve(size_t member);
  void work(size_t member);
  void poll_if_due();
  void disband();

  Runner* runner_;
  size_t size_;
  std::chrono::steady_clock::time_point next_poll_;

  std::mutex mutex_;
  std::condition_variable changed_;
  const Task* task_ = nullptr;  // Null once it is too late to join the step.
  size_t count_ = 0;
  size_t at_work_;  // The members from this one on sit steps out.
  bool disbanded_ = false;
  std::exception_ptr error_;
  size_t error_index_ = 0;
  // These two change under the mutex, and are watched without it.
  std::atomic<size_t> step_ = 0;
  std::atomic<size_t> busy_ = 0;
  std::atomic<size_t> next_ = 0;
  std::vector<std::thread> threads_;
};

// A team that outlasts its calls and their runners, and grows to the largest size asked for. New
// threads tend to share their maker's core for longer than a small tensor takes.
class KeptTeam {
 public:
  KeptTeam() = default;
  KeptTeam(const KeptTeam&) = delete;
  KeptTeam& operator=(const KeptTeam&) = delete;
  ~KeptTeam() { disband(); }

  void for_each(Runner& runner, int size, size_t count, const Team::Task& task);
  void disband();

 private:
  std::unique_ptr<Team> team_;
  std::uint64_t generation_ = 0;  // Of the process that has its threads.
};

}  // namespace reloom

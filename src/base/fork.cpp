#include "base/fork.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace reloom {
namespace {

constinit std::atomic<std::uint64_t> generation = 0;
constinit std::atomic<int> forks_pending = 0;
constinit std::atomic<int> threads_inside = 0;  // Those that hold a ForkSafeMutex or wait for one.
constinit thread_local int locks_held = 0;

void wait_for_zero(const std::atomic<int>& count) {
  while (count != 0) std::this_thread::sleep_for(std::chrono::microseconds(50));
}

void before_fork() {
  ++forks_pending;
  wait_for_zero(threads_inside);
}

void in_parent() { --forks_pending; }

void in_child() {
  ++generation;
  forks_pending = 0;
  threads_inside = 0;  // A thread that is turned away counts for a moment.
}

[[maybe_unused]] const int registered = ::pthread_atfork(before_fork, in_parent, in_child);

}  // namespace

std::uint64_t fork_generation() { return generation; }

void ForkSafeMutex::lock() {
  // A thread that holds one already must go on, since the fork waits for it.
  if (locks_held++ == 0) {
    for (++threads_inside; forks_pending != 0; ++threads_inside) {
      --threads_inside;
      wait_for_zero(forks_pending);
    }
  }
  mutex_.lock();
}

void ForkSafeMutex::unlock() {
  mutex_.unlock();
  if (--locks_held == 0) --threads_inside;
}

}  // namespace reloom

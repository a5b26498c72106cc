#pragma once

#include <cstdint>
#include <memory>
#include <mutex>

// A forked child has only the thread that forked, so a lock that another held would stay locked for
// ever. Every lock that outlives a call is one of these.
namespace reloom {

// Differs in a child from what it was in any of its ancestors.
std::uint64_t fork_generation();

// For short sections, which call back to no caller and wait for no thread's work. A fork waits
// until none is held, so the child finds what they guard in order.
class ForkSafeMutex {
 public:
  void lock();
  void unlock();

 private:
  std::mutex mutex_;
};

// For whole calls that take turns, which a fork cannot wait for. A child gets a new mutex, so what
// it guards must be fit for use at any point of a call.
template <typename Mutex = std::mutex>
class Turns {
 public:
  Mutex& mutex() {
    const std::scoped_lock lock(renewing_);
    if (generation_ != fork_generation()) {
      std::construct_at(&mutex_);
      generation_ = fork_generation();
    }
    return mutex_;
  }

 private:
  ForkSafeMutex renewing_;
  std::uint64_t generation_ = fork_generation();
  Mutex mutex_;
};

}  // namespace reloom

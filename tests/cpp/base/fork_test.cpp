#include "base/fork.h"

#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <thread>

#include "support/testing.h"

namespace reloom {
namespace {

bool holds_in_child(const std::function<bool()>& check) {
  const pid_t child = ::fork();
  if (child == 0) {
    ::alarm(30);
    ::_exit(check() ? 0 : 1);
  }
  int status = -1;
  ::waitpid(child, &status, 0);
  return status == 0;
}

TEST(Fork, WaitsUntilASectionIsComplete) {
  ForkSafeMutex outer;
  ForkSafeMutex inner;
  std::atomic<bool> entered = false;
  bool complete = false;
  const std::jthread holder([&](const std::stop_token& stop) {
    {
      const std::scoped_lock lock(outer);
      entered = true;
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      const std::scoped_lock nested(inner);
      complete = true;
    }
    // In the child, TSan would call a thread that had finished a leak.
    while (!stop.stop_requested()) std::this_thread::yield();
  });
  while (!entered) std::this_thread::yield();
  EXPECT_TRUE(holds_in_child([&] {
    const std::scoped_lock lock(outer);
    return complete;
  }));
}

TEST(Fork, FreesATurnInTheChildAlone) {
  Turns<> turns;
  std::atomic<bool> entered = false;
  std::atomic<bool> done = false;
  const std::jthread holder([&] {
    const std::scoped_lock lock(turns.mutex());
    entered = true;
    while (!done) std::this_thread::yield();
  });
  while (!entered) std::this_thread::yield();
  EXPECT_TRUE(holds_in_child([&] { return turns.mutex().try_lock(); }));
  EXPECT_FALSE(turns.mutex().try_lock());
  done = true;
}

}  // namespace
}  // namespace reloom

#include "base/team.h"

#include <unistd.h>

#include "support/testing.h"

namespace reloom {
namespace {

TEST(Team, RunsEachTaskOfEachStepOnce) {
  Runner runner({});
  Team team(runner, 3);
  for (size_t step = 0; step < 300; ++step) {
    std::vector<int> runs(step % 17);
    std::vector<size_t> by_member(team.size());
    team.for_each(runs.size(), [&](size_t index, size_t member) {
      ++runs[index];
      ++by_member.at(member);
      std::this_thread::yield();
    });
    ASSERT_THAT(runs, testing::Each(1));
    ASSERT_EQ(by_member[0] + by_member[1] + by_member[2], runs.size());
  }
}

TEST(Team, ThrowsTheFirstErrorAndStaysUsable) {
  Runner runner({});
  Team team(runner, 4);
  const auto fail_from_five = [](size_t index, size_t) {
    if (index >= 5) fail("task {}.", index);
  };
  EXPECT_THAT([&] { team.for_each(1000, fail_from_five); }, fails_with("task 5."));
  EXPECT_NO_THROW(team.for_each(5, fail_from_five));
}

TEST(Team, StopsInTheMiddleOfAStep) {
  std::atomic<bool> started = false;
  const auto caller = std::this_thread::get_id();
  Runner runner({.should_stop = [&] {
    EXPECT_EQ(std::this_thread::get_id(), caller);
    return started.load();
  }});
  Team team(runner, 2);
  EXPECT_THROW(team.for_each(SIZE_MAX / 2, [&](size_t, size_t) { started = true; }), Cancelled);
}

TEST(KeptTeam, FollowsEachCallsRunnerAndSize) {
  KeptTeam team;
  for (const int size : {3, 3, 1, 3, 2, 2, 4}) {
    Runner runner({});
    std::vector<int> runs(50);
    team.for_each(runner, size, runs.size(), [&](size_t index, size_t member) {
      EXPECT_LT(member, static_cast<size_t>(size));
      ++runs[index];
      std::this_thread::yield();
    });
    EXPECT_THAT(runs, testing::Each(1));
    Runner stopped({.should_stop = [] { return true; }});
    EXPECT_THROW(team.for_each(stopped, size, SIZE_MAX / 2, [](size_t, size_t) {}), Cancelled);
  }
}

TEST(KeptTeam, KeepsItsThreadsWhenFewerAreAskedFor) {
  KeptTeam team;
  Runner runner({});
  const auto threads_of = [&](size_t size) {
    std::vector<pid_t> threads(size);
    std::atomic<size_t> arrived = 0;
    team.for_each(runner, static_cast<int>(size), size, [&](size_t, size_t member) {
      threads[member] = ::gettid();
      // So that each member gets one task.
      for (++arrived; arrived < size;) std::this_thread::yield();
    });
    return threads;
  };
  const std::vector<pid_t> all = threads_of(4);
  EXPECT_THAT(threads_of(2), testing::ElementsAre(all[0], all[1]));
  EXPECT_THAT(threads_of(1), testing::ElementsAre(all[0]));
  EXPECT_EQ(threads_of(4), all);
}

}  // namespace
}  // namespace reloom

#include "base/runner.h"

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "base/checked.h"
#include "base/stop_point.h"
#include "base/text.h"

namespace reloom {
namespace {

constexpr int64_t kDefaultMemory = 192 * kMiB;
constexpr int64_t kLeastMemory = 1'000'000;
constexpr int kMostThreads = 1024;
constexpr auto kPollInterval = std::chrono::milliseconds(25);

thread_local const std::atomic<bool>* told_to_stop = nullptr;

int usable_cores() {
  cpu_set_t cores;
  if (::sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
  return static_cast<int>(std::max(1U, std::thread::hardware_concurrency()));
}

}  // namespace

void stop_point() {
  if (told_to_stop != nullptr && *told_to_stop) throw Cancelled();
}

Runner::Runner(RunOptions options) : options_(std::move(options)) {
  if (options_.threads < 0) fail("the number of threads cannot be {}", options_.threads);
  options_.threads = std::min(options_.threads == 0 ? usable_cores() : threads(), kMostThreads);
  if (options_.max_memory == 0) options_.max_memory = kDefaultMemory;
  if (options_.max_memory < kLeastMemory) {
    fail("a memory limit of {} bytes is too small; allow at least {}", options_.max_memory,
         format_size(kLeastMemory));
  }
}

int Runner::workers_for(int64_t bytes_each, int extra_threads) const {
  const int64_t affordable = memory() / std::max<int64_t>(bytes_each, 1);
  return static_cast<int>(std::clamp<int64_t>(affordable, 1, threads() + extra_threads));
}

void Runner::poll() const {
  if (options_.should_stop && options_.should_stop()) throw Cancelled();
  if (options_.on_progress && total_ > 0) options_.on_progress(done_, total_);
}

void Runner::for_each(size_t count, int workers, const std::function<void(size_t, size_t)>& task) {
  const size_t thread_count = std::min(count, static_cast<size_t>(workers));
  std::mutex mutex;
  std::condition_variable all_finished;
  size_t finished = 0;
  std::exception_ptr error;
  size_t error_index = count;
  std::atomic<size_t> next = 0;
  std::atomic<bool> stopping = false;

  const auto work = [&](size_t worker) {
    told_to_stop = &stopping;
    for (size_t index = next++; index < count; index = next++) {
      try {
        task(index, worker);
      } catch (...) {
        next = count;
        const std::scoped_lock lock(mutex);
        if (index < error_index) error = std::current_exception();
        error_index = std::min(index, error_index);
      }
    }
    const std::scoped_lock lock(mutex);
    if (++finished == thread_count) all_finished.notify_one();
  };

  std::vector<std::jthread> pool;
  try {
    for (size_t worker = 0; worker < thread_count; ++worker) pool.emplace_back(work, worker);
    for (bool done = false; !done; poll()) {
      std::unique_lock lock(mutex);
      done = all_finished.wait_for(lock, kPollInterval, [&] { return finished == thread_count; });
    }
  } catch (...) {
    next = count;
    stopping = true;
    throw;
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace reloom

#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>

#include "reloom/options.h"

namespace reloom {

// Runs one call's work on threads, while the calling thread reports progress and polls for a stop.
class Runner {
 public:
  explicit Runner(RunOptions options);

  [[nodiscard]] int threads() const { return options_.threads; }
  [[nodiscard]] std::int64_t memory() const { return options_.max_memory; }
  // As many as there are threads, if each can have `bytes_each`; at least one.
  [[nodiscard]] int workers_for(std::int64_t bytes_each, int extra_threads = 0) const;

  // Calls task(index, worker) for each index below `count`, starting them in order. After a failure
  // no more start, and the error of the lowest index is thrown.
  void for_each(size_t count, int workers, const std::function<void(size_t, size_t)>& task);

  // Progress, in bytes. Any thread may call these.
  void expect(std::int64_t bytes) { total_ += bytes; }
  void advance(std::int64_t bytes) { done_ += bytes; }

  // For the calling thread, between steps of its own. Throws Cancelled.
  void poll() const;

 private:
  RunOptions options_;
  std::atomic<std::int64_t> total_ = 0;
  std::atomic<std::int64_t> done_ = 0;
};

}  // namespace reloom

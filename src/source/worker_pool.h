#pragma once

#include <mutex>
#include <vector>

#include "base/fork.h"
#include "source/gatherer.h"

namespace reloom {

// Lends scratch memory to whichever threads read.
class WorkerPool {
 public:
  explicit WorkerPool(CheckedReader& reader) : reader_(reader) {}

  Worker take() {
    const std::scoped_lock lock(mutex_);
    if (idle_.empty()) return {Gatherer(reader_)};
    Worker worker = std::move(idle_.back());
    idle_.pop_back();
    return worker;
  }
  void give_back(Worker worker) {
    const std::scoped_lock lock(mutex_);
    idle_.push_back(std::move(worker));
  }

 private:
  CheckedReader& reader_;
  ForkSafeMutex mutex_;
  std::vector<Worker> idle_;
};

}  // namespace reloom

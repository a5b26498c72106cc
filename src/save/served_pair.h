#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "base/runner.h"
#include "containers/safetensors.h"
#include "save/arrangement.h"

namespace reloom {

// Two checkpoints of one model, each as `convert --like` would write it for a third.
class ServedPair {
 public:
  // The same bytes of a tensor on both sides.
  struct Stretch {
    size_t tensor = 0;
    int64_t offset = 0;
    std::span<const std::byte> before;
    std::span<const std::byte> after;
  };

  // Throws unless both have the settings and the tensors of `served`, which must outlive this.
  ServedPair(const Checkpoint& before, const Checkpoint& after, const Checkpoint& served);

  // Sorted by name.
  [[nodiscard]] const std::vector<SafetensorsEntry>& tensors() const { return entries_; }
  // What arranging `after` changed.
  [[nodiscard]] const std::vector<std::string>& notes() const { return after_.arrangement.notes(); }

  // Visits every byte once, in any order. `worker` is below the runner's number of threads, and
  // each visit may hold `scratch` bytes.
  void read(Runner& runner, int64_t scratch,
            const std::function<void(const Stretch&, size_t worker)>& visit) const;

 private:
  struct Side {
    Side(const Checkpoint& opened, const Checkpoint& served);

    Checkpoint checkpoint;
    Arrangement arrangement;
    std::vector<const OutputTensor*> by_name;
  };
  struct Task;

  [[nodiscard]] std::vector<Task> plan(const BandLimits& limits) const;

  Side before_;
  Side after_;
  std::vector<SafetensorsEntry> entries_;
};

}  // namespace reloom

#pragma once

#include <memory>
#include <span>
#include <vector>

#include "live/delivery_plan.h"
#include "plan/peaks.h"

namespace reloom {

// Makes the parcels of one update. Their bytes are those that converting would write. Any thread
// may use it.
class Packer {
 public:
  // `peaks` has the largest magnitude over all ranks for each of the delivery's peak_count().
  Packer(std::shared_ptr<const DeliveryPlan> plan, std::span<const float> peaks);

  [[nodiscard]] const DeliveryPlan& plan() const { return *plan_; }
  // `values` are the job's as its supplies give them, or empty if none are gathered. `parcels` has
  // room for each of its own.
  void pack(const Job& job, std::span<const std::byte> values,
            std::span<const std::span<std::byte>> parcels);
  // Once it returns, all that was read from a checkpoint has passed its CRC. No thread may pack.
  void finish();

 private:
  // A job's bytes, for each of its weight's tensors.
  using Made = std::vector<std::span<const std::byte>>;
  struct Room;

  void check_sizes(const Job& job, std::span<const std::byte> values,
                   std::span<const std::span<std::byte>> parcels) const;
  Made make(const Job& job, std::span<const std::byte> values, Room& room);
  Made encode(const Job& job, const OutputTensor& gathered, const std::byte* values, Room& room);

  std::shared_ptr<const DeliveryPlan> plan_;
  const Delivery& delivery_;
  CheckedReader reader_;
  Peaks peaks_;
};

}  // namespace reloom

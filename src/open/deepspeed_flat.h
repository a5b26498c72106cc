#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "containers/container.h"
#include "containers/striped_blob.h"
#include "open/deepspeed_states.h"

// Finding tensors in ZeRO's flat partitions. Each gets one chunk, however many ranks it lies on.
namespace reloom::deepspeed {

// One flat tensor of each rank's, in the order of the ranks.
struct Partitions {
  // Throws if its dtype is not that of the others.
  void add(const ContainerTensor& flat);

  DType dtype = DType::kF32;
  std::vector<Stripe> stripes;
};

// ZeRO-1 and 2 lay a group's tensors end to end, and cut the whole. `paddings` may be empty.
Container cut_joined_groups(const Groups& groups, std::vector<Partitions> partitions,
                            std::span<const std::vector<int64_t>> paddings);

// ZeRO-3 cuts each tensor, and each rank lays its pieces end to end.
Container cut_striped_groups(const Groups& groups, std::vector<Partitions> partitions);

}  // namespace reloom::deepspeed

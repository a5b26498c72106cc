#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace reloom {

// How Megatron spreads a model over ranks.

// One of `count` equal parts.
struct Share {
  std::int64_t index = 0;
  std::int64_t count = 1;
};

// What one model chunk on one rank holds.
struct MegatronPlace {
  Share tensor;
  Share expert_tensor;
  Share expert;
  std::vector<int> layers;  // The global number of each local layer.
  bool first = true;        // It has the embedding.
  bool last = true;         // It has the final norm and the head.
};

struct MegatronParallel {
  std::int64_t tp = 1;
  std::int64_t pp = 1;
  std::int64_t ep = 1;
  std::optional<std::int64_t> etp{};  // TP, if unset.
  std::int64_t vpp = 1;
  // Layers are shared equally, apart from these.
  std::optional<std::int64_t> first_stage_layers{};
  std::optional<std::int64_t> last_stage_layers{};
  bool embedding_is_a_layer = false;
  bool loss_is_a_layer = false;
  // Or they are counted out: each stage of the first virtual chunk, then of the second, and so on.
  std::vector<std::int64_t> stage_layers{};
};

// A place for each virtual chunk of the rank at these coordinates.
std::vector<MegatronPlace> megatron_places(const MegatronParallel& parallel, int layers,
                                           std::int64_t tp_rank, std::int64_t pp_rank,
                                           std::int64_t ep_rank, std::int64_t etp_rank);

// The same for a rank's number, in Megatron's default order, tp-cp-ep-dp-pp.
std::vector<MegatronPlace> megatron_places(const MegatronParallel& parallel, int layers,
                                           std::int64_t rank, std::int64_t world);

}  // namespace reloom

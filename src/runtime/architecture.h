#pragma once

#include <cstdint>
#include <vector>

#include "models/model.h"
#include "models/modules/rope.h"

namespace reloom {

// The settings that the forward pass computes with. Their modules say what each means.
struct Architecture {
  struct Layer {
    bool moe = false;
    bool sliding = false;
  };

  // A model with a module or a setting that has no forward pass is an error that names it.
  explicit Architecture(const Model& model);

  std::vector<Layer> layers;
  std::int64_t vocab = 0;
  std::int64_t hidden = 0;
  std::int64_t max_positions = 0;
  double norm_eps = 0;

  bool latent = false;
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t head_dim = 0;  // Of queries and keys.
  std::int64_t value_dim = 0;
  std::int64_t window = 0;
  Rope rope;
  // The values of a head that are rotated: its first, or under latent attention its last.
  std::int64_t rotary_dim = 0;
  bool interleaved_rotary = false;
  // What YaRN multiplies the scores of latent attention by, besides Rope::magnitude.
  double score_gain = 1;

  bool clamped = false;
  double swiglu_limit = 0;
  std::int64_t experts = 0;
  std::int64_t experts_per_token = 0;
  bool normalize_top_k = false;
  bool sigmoid_router = false;
  std::int64_t expert_groups = 1;
  std::int64_t groups_per_token = 1;
  double routed_scale = 1;

  [[nodiscard]] std::int64_t unrotated_dim() const { return head_dim - rotary_dim; }
  [[nodiscard]] bool any_layer(bool Layer::*trait) const {
    return std::ranges::any_of(layers, trait);
  }
};

}  // namespace reloom

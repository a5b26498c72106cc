#pragma once

#include <cstdint>
#include <vector>

#include "models/model.h"

namespace reloom {

// The settings that the forward pass reads for each token. Their modules say what each means.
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

  std::int64_t window = 0;

  enum class Activation : std::uint8_t { kSilu, kClamped, kLimited, kGelu, kSquared };
  Activation activation = Activation::kSilu;
  double swiglu_limit = 0;
  std::int64_t experts = 0;
  std::int64_t experts_per_token = 0;
  bool normalize_top_k = false;
  bool sigmoid_router = false;
  bool root_softplus = false;  // In place of its sigmoid.
  std::int64_t expert_groups = 1;
  std::int64_t groups_per_token = 1;
  double routed_scale = 1;

  [[nodiscard]] bool any_layer(bool Layer::*trait) const {
    return std::ranges::any_of(layers, trait);
  }
};

}  // namespace reloom

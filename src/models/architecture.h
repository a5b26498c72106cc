#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace reloom {

struct Rope {
  enum class Scaling : std::uint8_t { kNone, kLinear, kYarn, kLlama3 };

  double theta = 10000;
  Scaling scaling = Scaling::kNone;
  double factor = 1;
  std::int64_t original_positions = 0;  // YaRN and Llama 3.

  // YaRN.
  double beta_fast = 32;
  double beta_slow = 1;
  bool truncate = true;
  std::optional<double> attention_factor;
  std::optional<double> mscale;
  std::optional<double> mscale_all_dim;

  // Llama 3.
  double low_freq_factor = 1;
  double high_freq_factor = 4;

  // What cos and sin are multiplied by: 1, except under YaRN.
  [[nodiscard]] double magnitude() const;
};

enum class Activation : std::uint8_t {
  kSwiGlu,         // silu(gate) * up
  kClampedSwiGlu,  // g * sigmoid(1.702 g) * (u + 1), g = min(gate, limit), u = clamp(up, +-limit)
};

// Fixed from the config, and never read from a tensor's name or an object's type.
struct LayerRole {
  bool moe = false;
  bool sliding = false;
  bool operator==(const LayerRole&) const = default;
};

// Keys and values come from one short vector for each token, and queries may come from another.
struct LatentAttention {
  // Of the two vectors' norms. transformers does not take it from the config.
  static constexpr double kNormEps = 1e-6;

  std::int64_t query_rank = 0;  // 0: one matrix makes the queries.
  std::int64_t rank = 0;
  std::int64_t value_dim = 0;
};

// Everything about a model that decides its parameters and its logits.
struct Architecture {
  std::string family;  // The Hugging Face model_type.
  std::vector<LayerRole> layers;
  std::int64_t vocab = 0;
  std::int64_t hidden = 0;
  std::int64_t max_positions = 0;
  double norm_eps = 0;
  bool tied_embeddings = false;

  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t head_dim = 0;  // Of queries and keys.
  std::int64_t window = 0;    // Keys that a sliding layer sees, the token's own included.
  bool qkv_bias = false;
  bool output_bias = false;
  bool qk_norm = false;
  bool sinks = false;
  std::optional<LatentAttention> latent;
  Rope rope;
  // The values of a head that are not rotated: its last, or under latent attention its first.
  std::int64_t unrotated_dim = 0;
  bool interleaved_rotary = false;  // A pair is two neighbours, and not half the rotated apart.

  Activation activation = Activation::kSwiGlu;
  double swiglu_limit = 0;
  bool mlp_bias = false;         // In dense layers and experts alike.
  std::int64_t dense_width = 0;  // The config's intermediate_size, even if no layer is dense.

  std::int64_t experts = 0;
  std::int64_t expert_width = 0;
  std::int64_t experts_per_token = 0;
  bool normalize_top_k = false;  // The chosen experts' weights sum to 1.
  bool router_bias = false;
  // Experts are weighed by a sigmoid each, not a softmax, and chosen by that plus a correction.
  bool sigmoid_router = false;
  // A token chooses within its best groups, which are ranked by the sum of their two best experts.
  std::int64_t expert_groups = 1;
  std::int64_t groups_per_token = 1;
  double routed_scale = 1;        // Multiplies the chosen experts' weights.
  std::int64_t shared_width = 0;  // Of the expert that every token visits as well. 0: none.

  // Multi-token prediction: MoE layers that follow `layers` and play no part in the logits. Configs
  // name them whether or not a checkpoint has them, so only its tensors set these two.
  std::int64_t mtp_layers = 0;
  bool mtp_vocabulary = false;  // Each has an embedding and a head of its own.

  [[nodiscard]] std::int64_t rotary_dim() const { return head_dim - unrotated_dim; }
  [[nodiscard]] std::int64_t value_dim() const { return latent ? latent->value_dim : head_dim; }
  // What YaRN multiplies the scores of latent attention by, besides Rope::magnitude. Otherwise 1.
  [[nodiscard]] double score_gain() const;
  [[nodiscard]] bool any_layer(bool LayerRole::*trait) const;
  [[nodiscard]] bool every_layer(bool LayerRole::*trait) const;
};

}  // namespace reloom

#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "layouts/layout.h"
#include "layouts/megatron/options.h"

namespace reloom {

// The global tensors of a torch_dist checkpoint. They do not depend on TP, PP or EP.

struct MegatronOptions {
  LayerKeys layer_keys = LayerKeys::kStacked;
  std::string prefix{};
  // Rows of the embedding and the head, padding included. 0: the vocabulary.
  int64_t embedding_rows = 0;
  int64_t head_rows = 0;
  // The norm before the experts has one key under Transformer Engine and another in the local
  // spec. With both, either kind of model loads the checkpoint. Under latent attention it is a
  // dense layer's norm that has these two keys, and the specs use them the other way round.
  bool engine_norm_key = true;
  bool local_norm_key = true;
  // Likewise for the norms of the latent vectors.
  bool engine_latent_keys = true;
  bool local_latent_keys = true;
  bool tied_head_stored = false;
};

Layout megatron_layout(const Model& model, const MegatronOptions& options);

// The options that a checkpoint's index dictates. `shape_of` is null for a key that it lacks.
MegatronOptions detect_megatron_options(
    const Model& model, const std::function<const Dims*(std::string_view)>& shape_of);

// For each KV group: its query heads, its key head, its value head.
Rows grouped_qkv(const Model& model, const Role& query);

// The two names of the norm of a latent vector, within a layer.
struct LatentNormNames {
  std::string engine;
  std::string local;
};
LatentNormNames latent_norm_names(Kind norm);

// The name, within an MTP layer, of a parameter that is not its inner layer's. Otherwise empty.
std::string_view mtp_name(Kind kind);
// What precedes the inner layer's keys.
constexpr std::string_view kMtpInnerLayer = "transformer_layer.";
bool is_mtp_key(std::string_view key);

constexpr std::string_view kExtraStateRule = "extra state";
constexpr std::string_view kOptimizerRule = "optimizer state";

// The rule under which an entry that is no weight is left out, or nothing.
std::string_view megatron_set_aside_rule(std::string_view key);

std::string_view name_of(LayerKeys keys);

}  // namespace reloom

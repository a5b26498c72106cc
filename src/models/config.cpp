#include "models/config.h"

#include "base/error.h"
#include "base/json.h"
#include "models/family.h"
#include "models/rope_config.h"

namespace reloom {
namespace {

// Far above any model, and low enough that a hostile config cannot exhaust memory.
constexpr std::int64_t kMostLayers = 4096;
constexpr std::int64_t kMostExpertsInAll = 1 << 17;
constexpr std::int64_t kMostHeadsInAll = 1 << 17;

void check_consistency(const Architecture& model) {
  if (model.heads % model.kv_heads != 0) {
    fail("'num_attention_heads' ({}) is not a multiple of 'num_key_value_heads' ({})", model.heads,
         model.kv_heads);
  }
  if (model.unrotated_dim != 0 && (model.rotary_dim() < 2 || model.rotary_dim() % 2 != 0)) {
    fail("'{}' rotates {} values of a head, but rotary embeddings need an even number",
         model.latent ? "qk_rope_head_dim" : "partial_rotary_factor", model.rotary_dim());
  }
  if (model.unrotated_dim == 0 && (model.head_dim < 2 || model.head_dim % 2 != 0)) {
    fail("'head_dim' is {}, but rotary embeddings need an even size", model.head_dim);
  }
  if (model.norm_eps < 0) fail("'rms_norm_eps' is negative: {}", model.norm_eps);
  if (model.experts_per_token > model.experts) {
    fail("'num_experts_per_tok' is {}, but there are {} experts", model.experts_per_token,
         model.experts);
  }
  if (model.experts * std::ssize(model.layers) > kMostExpertsInAll) {
    fail("{} layers of {} experts are over the limit of {} in all", model.layers.size(),
         model.experts, kMostExpertsInAll);
  }
  if (model.heads * std::ssize(model.layers) > kMostHeadsInAll) {
    fail("{} layers of {} heads are over the limit of {} in all", model.layers.size(), model.heads,
         kMostHeadsInAll);
  }
}

}  // namespace

Architecture read_architecture(const Json& config) {
  const Family& family = find_family(required_value<std::string>(config, "model_type"));
  Json settings = {{"rms_norm_eps", 1e-6}, {"default_theta", 10000}};
  settings.update(parse_json(family.defaults));
  settings.update(config);

  Architecture model;
  model.family = family.model_type;
  const std::int64_t layers = read_size(settings, "num_hidden_layers");
  if (layers > kMostLayers) fail("{} layers are over the limit of {}", layers, kMostLayers);
  model.layers.resize(static_cast<size_t>(layers));
  model.vocab = read_size(settings, "vocab_size");
  model.hidden = read_size(settings, "hidden_size");
  model.dense_width = read_size(settings, "intermediate_size");
  model.max_positions = read_size(settings, "max_position_embeddings");
  model.norm_eps = required_value<double>(settings, "rms_norm_eps");
  model.tied_embeddings = optional_value<bool>(settings, "tie_word_embeddings").value_or(false);
  const auto size_or = [&](std::string_view key, std::int64_t derived) {
    return find_value(settings, key) == nullptr ? derived : read_size(settings, key);
  };
  model.heads = read_size(settings, "num_attention_heads");
  model.kv_heads = size_or("num_key_value_heads", model.heads);
  model.head_dim = size_or("head_dim", model.hidden / model.heads);
  model.rope = read_rope(settings, model.max_positions);
  if (const double share = read_rotary_share(settings).value_or(1);
      share != 1 && !family.partial_rotary) {
    fail("'partial_rotary_factor' is {}; {} supports only 1", share, family.model_type);
  }
  family.read(settings, model);
  check_consistency(model);
  return model;
}

Json write_config(const Architecture& architecture, const Json& base) {
  const Family& family = find_family(architecture.family);
  Json config = base.is_object() ? base : Json::object();
  config["model_type"] = family.model_type;
  config["architectures"] = Json::array({family.class_name});
  config["num_hidden_layers"] = architecture.layers.size();
  config["vocab_size"] = architecture.vocab;
  config["hidden_size"] = architecture.hidden;
  config["intermediate_size"] = architecture.dense_width;
  config["max_position_embeddings"] = architecture.max_positions;
  config["rms_norm_eps"] = architecture.norm_eps;
  config["tie_word_embeddings"] = architecture.tied_embeddings;
  config["num_attention_heads"] = architecture.heads;
  config["num_key_value_heads"] = architecture.kv_heads;
  config["head_dim"] = architecture.head_dim;
  config.emplace("hidden_act", "silu");
  write_rope(architecture.rope, config);
  family.write(architecture, config);
  return config;
}

}  // namespace reloom

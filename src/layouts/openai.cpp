#include "layouts/openai.h"

#include <set>

#include "base/json.h"
#include "codecs/mxfp4.h"
#include "layouts/resolver.h"
#include "models/comparing.h"
#include "models/config.h"
#include "models/family.h"
#include "models/modules/moe.h"
#include "models/modules/rope.h"

namespace reloom {
namespace {

constexpr std::array<std::string_view, 10> kSharedKeys = {
    "num_hidden_layers", "vocab_size",          "hidden_size",         "intermediate_size",
    "head_dim",          "num_attention_heads", "num_key_value_heads", "sliding_window",
    "swiglu_limit",      "rope_theta",
};

constexpr std::string_view kGptOss = "gpt_oss";

constexpr auto kPlaces = std::to_array<Place>({
    {"embedding.weight", "embedding"},
    {"norm.scale", "final_norm"},
    {"unembedding.weight", "head"},
    {"attn.norm.scale", "attention.norm"},
    {"attn.qkv.*", "attention.q attention.k attention.v"},
    {"attn.out.*", "attention.out"},
    {"attn.sinks", "attention.sinks"},
    {"mlp.norm.scale", "mlp.norm"},
    {"mlp.gate.*", "router"},
    {.names = "mlp.mlp1_weight",
     .parts = "experts.gate experts.up",
     .alternating = true,
     .codec = dotted_mxfp4_codec},
    {.names = "mlp.mlp1_bias", .parts = "experts.gate.bias experts.up.bias", .alternating = true},
    {.names = "mlp.mlp2_weight", .parts = "experts.down", .codec = dotted_mxfp4_codec},
    {"mlp.mlp2_bias", "experts.down.bias"},
});

void require_gpt_oss(const Model& model) {
  if (model.family("the openai layout").model_type != kGptOss) {
    fail("the openai layout holds GPT-OSS only, and this model is {}", model.model_type());
  }
}

}  // namespace

Layout openai_layout(const Model& model) {
  require_gpt_oss(model);
  Layout layout;
  for (size_t index = 0; index < model.parameters().size(); ++index) {
    if (const auto placed = placed_from(model, index, {kPlaces})) {
      add_resolved(model, *placed, {.layers = "block."}, {}, layout);
    }
  }
  return layout;
}

bool is_openai_config(const Json& config) {
  return !config.contains("model_type") && config.contains("experts_per_token");
}

Json hf_config_from_openai(const Json& config) {
  std::set<std::string, std::less<>> unread;
  for (const auto& item : config.items()) unread.insert(item.key());
  const auto take = [&](std::string_view key) -> Json {
    unread.erase(std::string(key));
    return required_value<double>(config, key);
  };
  Json result = {{"model_type", kGptOss}};
  // Optional in OpenAI's code, which then clamps at 7.
  if (!config.contains("swiglu_limit")) result["swiglu_limit"] = 7.0;
  for (const std::string_view key : kSharedKeys) {
    if (!result.contains(key)) result[key] = take(key);
  }
  result["num_local_experts"] = take("num_experts");
  result["num_experts_per_tok"] = take("experts_per_token");
  Json& rope = result["rope_scaling"] = {
      {"rope_type", "yarn"},
      {"factor", take("rope_scaling_factor")},
      {"original_max_position_embeddings", take("initial_context_length")},
      {"beta_fast", take("rope_ntk_beta")},
      {"beta_slow", take("rope_ntk_alpha")},
      {"truncate", false}};
  const double factor = std::max(rope["factor"].get<double>(), 1.0);
  result["max_position_embeddings"] =
      std::floor(factor * rope["original_max_position_embeddings"].get<double>());
  if (factor == 1) rope = {{"rope_type", "default"}};
  if (!unread.empty()) fail("'{}' is not a setting of OpenAI's config", *unread.begin());
  return write_config(read_config(result), Json::object());
}

Json openai_config(const Model& model) {
  require_gpt_oss(model);
  const Settings& s = model.settings();
  require_known_maths(s, "OpenAI's code");
  const Rope rope = rope_of(s);
  const bool scaled = rope.scaling == Rope::Scaling::kYarn;
  Json config = {
      {"num_experts", s[kExperts]},
      {"experts_per_token", s[kExpertsPerToken]},
      {"initial_context_length", scaled ? rope.original_positions : s[kMaxPositions]},
      {"rope_scaling_factor", scaled ? rope.factor : 1.0},
      {"rope_ntk_beta", rope.beta_fast},
      {"rope_ntk_alpha", rope.beta_slow},
  };
  const Json hf = write_config(s, {{"sliding_window", s[kMaxPositions]}});
  for (const std::string_view key : kSharedKeys) config[key] = hf.at(key);

  const auto lost = compare_settings(s, read_config(hf_config_from_openai(config)));
  if (!lost.empty()) {
    fail("the openai layout cannot state this model's '{}': it is {}, and OpenAI's code uses {}",
         lost.front().setting, lost.front().first, lost.front().second);
  }
  return config;
}

}  // namespace reloom

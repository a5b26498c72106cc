#include "layouts/openai.h"

#include <set>

#include "base/json.h"
#include "models/config.h"
#include "models/family.h"

namespace reloom {
namespace {

constexpr std::array<std::string_view, 10> kSharedKeys = {
    "num_hidden_layers", "vocab_size",          "hidden_size",         "intermediate_size",
    "head_dim",          "num_attention_heads", "num_key_value_heads", "sliding_window",
    "swiglu_limit",      "rope_theta",
};

StoredTensor experts_tensor(const Model& model, const std::string& name, const Role& role,
                            const Rows& rows) {
  if (role.bias) return join_rows(model, name + "_bias", rows);
  StoredTensor tensor = join_rows(model, name + "_weight.blocks", rows);
  tensor.scales_name = name + "_weight.scales";
  return tensor;
}

// Empty for a parameter that travels in another's tensor.
std::optional<StoredTensor> tensor_for(const Model& model, const Role& role) {
  const std::string block = role.layer == kNoLayer ? "" : fmt::format("block.{}.", role.layer);
  const std::string suffix = weight_or_bias(role);
  const auto alone = [&](const std::string& name) {
    return join_rows(model, block + name, concatenated(model, {role}));
  };
  switch (role.kind) {
    // clang-format off
    case Kind::kEmbedding:     return alone("embedding.weight");
    case Kind::kFinalNorm:     return alone("norm.scale");
    case Kind::kHead:          return alone("unembedding.weight");
    case Kind::kAttentionNorm: return alone("attn.norm.scale");
    case Kind::kOutput:        return alone("attn.out." + suffix);
    case Kind::kSinks:         return alone("attn.sinks");
    case Kind::kMlpNorm:       return alone("mlp.norm.scale");
    case Kind::kRouter:        return alone("mlp.gate." + suffix);
    // clang-format on
    case Kind::kQuery:
      return join_rows(model, block + "attn.qkv." + suffix,
                       concatenated(model, {role, role.with(Kind::kKey), role.with(Kind::kValue)}));
    case Kind::kExpertGate:
      return experts_tensor(model, block + "mlp.mlp1", role,
                            alternating(model, role, role.with(Kind::kExpertUp)));
    case Kind::kExpertDown:
      return experts_tensor(model, block + "mlp.mlp2", role, concatenated(model, {role}));
    default:
      return std::nullopt;
  }
}

}  // namespace

Layout openai_layout(const Model& model) {
  Layout layout;
  for (const Parameter& parameter : model.parameters()) {
    if (auto tensor = tensor_for(model, parameter.role)) layout.push_back(std::move(*tensor));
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
  Json result = {{"model_type", kGptOss.model_type}};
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
  return write_config(read_architecture(result), Json::object());
}

Json openai_config(const Architecture& architecture) {
  if (architecture.family != kGptOss.model_type) {
    fail("the openai layout holds GPT-OSS only, and this model is {}", architecture.family);
  }
  const Rope& rope = architecture.rope;
  const bool scaled = rope.scaling == Rope::Scaling::kYarn;
  Json config = {
      {"num_experts", architecture.experts},
      {"experts_per_token", architecture.experts_per_token},
      {"initial_context_length", scaled ? rope.original_positions : architecture.max_positions},
      {"rope_scaling_factor", scaled ? rope.factor : 1.0},
      {"rope_ntk_beta", rope.beta_fast},
      {"rope_ntk_alpha", rope.beta_slow},
  };
  const Json hf = write_config(architecture, {{"sliding_window", architecture.max_positions}});
  for (const std::string_view key : kSharedKeys) config[key] = hf.at(key);

  const auto lost =
      compare_settings(architecture, read_architecture(hf_config_from_openai(config)));
  if (!lost.empty()) {
    fail("the openai layout cannot state this model's '{}': it is {}, and OpenAI's code uses {}",
         lost.front().setting, lost.front().first, lost.front().second);
  }
  return config;
}

}  // namespace reloom

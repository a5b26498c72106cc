#include "models/engine_settings.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>

#include "base/json.h"
#include "models/config.h"
#include "models/family.h"
#include "models/modules/attention.h"
#include "models/modules/decoder.h"
#include "models/modules/mlp.h"

namespace reloom {
namespace {

struct BuiltIn {
  std::string_view model_types;
  std::string_view keys;  // Of the language model's config.
  std::optional<Engine> only{};
};

constexpr auto kBuiltIn = std::to_array<BuiltIn>({
    {"granitemoe qwen3_next qwen3_5 qwen3_5_text qwen3_5_moe qwen3_5_moe_text deepseek_v3 kimi_k2 "
     "kimi_k25 glm4_moe_lite glm_moe_dsa deepseek_v32",
     R"({"attention_bias": false})"},
    {"hy_v3", R"({"attention_bias": false, "mlp_bias": false})"},
    {"deepseek_v3 kimi_k2 kimi_k25 glm4_moe_lite", R"({"rope_interleave": true})", Engine::kVllm},
    {"mimo_v2_flash", R"({"routed_scaling_factor": 1})"},
    {"olmoe", R"({"rms_norm_eps": 1e-5, "attention_bias": false, "norm_topk_prob": false})"},
    {"qwen2_moe", R"({"use_sliding_window": false, "layer_types": null})"},
    {"qwen2_moe", R"({"qkv_bias": true})", Engine::kVllm},
});

// Whatever the config says, the head is the embedding, or is a matrix of its own.
struct BuiltInHead {
  std::string_view model_types;
  bool tied = false;
  std::optional<Engine> only{};
};

constexpr auto kBuiltInHeads = std::to_array<BuiltInHead>({
    {"gpt_oss glm4_moe glm4_moe_lite qwen3_next minimax_m2 mimo_v2_flash olmoe"},
    {"deepseek_v3 kimi_k2 kimi_k25 glm_moe_dsa deepseek_v32 deepseek_v4", false, Engine::kVllm},
    {"mixtral qwen2_moe qwen3_moe", false, Engine::kSglang},
    {"gemma3 gemma3_text", true, Engine::kSglang},
});

// Parameters of one layer. A model has at most one of the first two pairs.
constexpr auto kJoinedBySglang = std::to_array<std::pair<std::string_view, std::string_view>>(
    {{"attention.q_down", "attention.kv_down"},
     {"attention.q_down", "attention.kv"},
     {"compressor.kv", "compressor.gate"},
     {"indexer.kv", "indexer.gate"}});

bool is_among(std::string_view model_types, const Settings& settings) {
  return std::ranges::count(words_of(model_types), settings.family->model_type) > 0;
}

template <typename Row>
bool applies(const Row& row, Engine engine, const Settings& settings) {
  return row.only.value_or(engine) == engine && is_among(row.model_types, settings);
}

Settings as_vllms_gpt_oss(Settings settings) {
  constexpr double kReleasedEps = 1e-5;
  constexpr double kReleasedLimit = 7;
  settings.set(kNormEps, kReleasedEps);
  settings.set(kSwiGluLimit, kReleasedLimit);
  PerLayer types;
  for (int layer = 0; layer < settings[kLayers]; ++layer)
    types.push_back(layer % 2 == 0 ? kSlidingAttention : kFullAttention);
  settings.set(kLayerTypes, types);
  settings.foreign.erase("swiglu_alpha");
  return settings;
}

}  // namespace

std::vector<SettingDifference> ignored_by(Engine engine, const Settings& settings) {
  const Family& family = *settings.family;
  Json keys = Json::object();
  for (const BuiltIn& row : kBuiltIn) {
    if (applies(row, engine, settings)) keys.update(parse_json(row.keys));
  }
  Settings own = settings;
  Settings built = settings;
  if (!keys.empty()) {
    // Both sides pass through a config, which may not state all that the tensors showed.
    Json config = write_config(settings, Json::object());
    own = read_config(config);
    (family.config_root.empty() ? config : config[family.config_root]).update(keys);
    built = read_config(config);
  }
  for (const BuiltInHead& row : kBuiltInHeads) {
    if (applies(row, engine, settings)) built.set(kTied, row.tied);
  }
  if (engine == Engine::kVllm && is_among("gpt_oss", settings)) built = as_vllms_gpt_oss(built);
  return compare_settings(own, built);
}

bool breaks_vllm_reload(const Settings& settings) {
  // The first three lose their attention sinks. The last has loaders that the reload cannot wrap.
  return is_among("gpt_oss mimo_v2_flash deepseek_v4 minimax_m2", settings);
}

std::string_view sglang_fault(const Model& model, const SglangUpdate& update) {
  const Settings& s = model.settings();
  if (std::ranges::count(model.parameters(), "router.norm", &Parameter::local_name) > 0) {
    return "SGLang folds each router's scale into its norm at the first request, and would keep "
           "the "
           "old one while reporting success; restart it on a converted folder";
  }
  if (model.find("vision.head.probe")) {
    return "SGLang's tower has no pooling head, and its loader stops at one; Gemma never uses it, "
           "so "
           "save the model with vision_use_head false";
  }
  if (s[kValueScale] != 1 && !update.from_disk) {
    return "SGLang multiplies every o_proj by attention_value_scale after each request, so buckets "
           "would shrink them while it reports success; use update_from_disk";
  }
  if (update.fused_fp8_attention && is_among("hy_v3", s)) {
    return "with hpc_ops attention and an FP8 cache, SGLang copies the norms of q and k once, and "
           "would keep the old ones; launch it with another --attention-backend";
  }
  return "";
}

std::vector<std::pair<size_t, size_t>> joined_by_sglang(const Model& model) {
  std::vector<std::pair<size_t, size_t>> pairs;
  for (int layer = 0; layer < model.layers(); ++layer) {
    for (const auto& [one, other] : kJoinedBySglang) {
      const auto first = model.find(layer, one);
      const auto second = model.find(layer, other);
      if (first && second) pairs.emplace_back(*first, *second);
    }
  }
  return pairs;
}

}  // namespace reloom

#include "models/vllm_settings.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "base/json.h"
#include "models/config.h"
#include "models/family.h"
#include "models/modules/attention.h"
#include "models/modules/decoder.h"
#include "models/modules/mlp.h"

namespace reloom {
namespace {

struct BuiltIntoVllm {
  std::string_view model_types;
  std::string_view keys;  // Of the language model's config.
};

constexpr auto kBuiltIntoVllm = std::to_array<BuiltIntoVllm>({
    {"granitemoe qwen3_next qwen3_5 qwen3_5_text qwen3_5_moe qwen3_5_moe_text",
     R"({"attention_bias": false})"},
    {"hy_v3", R"({"attention_bias": false, "mlp_bias": false})"},
    {"glm4_moe_lite kimi_k25", R"({"attention_bias": false, "rope_interleave": true})"},
    {"glm_moe_dsa deepseek_v32", R"({"attention_bias": false})"},
    {"mimo_v2_flash", R"({"routed_scaling_factor": 1})"},
    {"olmoe", R"({"rms_norm_eps": 1e-5, "attention_bias": false, "norm_topk_prob": false})"},
    {"qwen2_moe", R"({"qkv_bias": true, "use_sliding_window": false, "layer_types": null})"},
});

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

std::vector<SettingDifference> ignored_by_vllm(const Settings& settings) {
  const Family& family = *settings.family;
  if (family.model_type == "gpt_oss") return compare_settings(settings, as_vllms_gpt_oss(settings));
  for (const auto& [types, keys] : kBuiltIntoVllm) {
    if (std::ranges::count(words_of(types), family.model_type) == 0) continue;
    Json config = write_config(settings, Json::object());
    const Settings own = read_config(config);
    (family.config_root.empty() ? config : config[family.config_root]).update(parse_json(keys));
    return compare_settings(own, read_config(config));
  }
  return {};
}

bool breaks_vllm_reload(const Settings& settings) {
  // The first three lose their attention sinks. The last has loaders that the reload cannot wrap.
  return std::ranges::count(words_of("gpt_oss mimo_v2_flash deepseek_v4 minimax_m2"),
                            settings.family->model_type) > 0;
}

}  // namespace reloom

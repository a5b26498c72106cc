// DeepSeek-V3, and the families that took over its experts: Kimi-K2 and GLM-4.5.

#include <algorithm>

#include "base/error.h"
#include "models/config.h"
#include "models/families/deepseek.h"

namespace reloom::family {
namespace {

constexpr std::string_view kReleasedGlm = R"({
  "vocab_size": 151552, "num_attention_heads": 96, "head_dim": 128, "attention_bias": true,
  "rope_theta": 1e6, "num_nextn_predict_layers": 1})";

void read_counts(const Json& config, Settings& s) {
  const int64_t dense = read_count(config, "first_k_dense_replace");
  PerLayer moe;
  for (int64_t layer = 0; layer < s[kLayers]; ++layer) moe.push_back(layer >= dense ? 1 : 0);
  s.set(kMoeLayers, moe);
  s.set(kSharedWidth, read_count(config, "n_shared_experts") * s[kExpertWidth]);
}

void write_counts(const Settings& s, Json& config) {
  const PerLayer moe = s[kMoeLayers];
  config["first_k_dense_replace"] = std::ranges::find(moe, 1) - moe.begin();
  config["n_shared_experts"] = s[kSharedWidth] / std::max<int64_t>(s[kExpertWidth], 1);
}

void read_latent_heads(const Json& config, Settings& s) {
  const auto kv_heads = optional_value<int64_t>(config, kKvHeads.name).value_or(s[kHeads]);
  if (kv_heads != s[kHeads]) {
    fail("'num_key_value_heads' is {}; only {} is supported", kv_heads, s[kHeads]);
  }
  if (!config.contains(kQueryRank.name)) fail("'q_lora_rank' is missing; null means none");
  const bool low_rank = find_value(config, kQueryRank.name) != nullptr;
  s.set(kQueryRank, low_rank ? read_size(config, kQueryRank.name) : 0);
}

void write_latent_heads(const Settings& s, Json& config) {
  if (!s[kLatent]) fail("it needs latent attention");
  config[kKvHeads.name] = s[kHeads];
  config[kQueryRank.name] = s[kQueryRank] == 0 ? Json() : Json(s[kQueryRank]);
  // transformers derives both, and takes the first for the rotated part alone.
  config.erase("head_dim");
  config.erase("qk_head_dim");
}

}  // namespace

const std::string_view kReleasedLatent = R"({
  "num_hidden_layers": 61, "hidden_size": 7168, "intermediate_size": 18432,
  "moe_intermediate_size": 2048, "q_lora_rank": 1536, "kv_lora_rank": 512, "v_head_dim": 128,
  "qk_nope_head_dim": 128, "qk_rope_head_dim": 64})";

const std::string_view kTinyLatent = R"({
  "num_hidden_layers": 4, "vocab_size": 256, "hidden_size": 64, "intermediate_size": 96,
  "num_attention_heads": 8, "q_lora_rank": 48, "kv_lora_rank": 32, "v_head_dim": 12,
  "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "first_k_dense_replace": 1,
  "moe_intermediate_size": 48, "n_routed_experts": 12, "num_experts_per_tok": 4,
  "max_position_embeddings": 16384,
  "rope_scaling": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 4096,
                   "mscale": 1, "mscale_all_dim": 1}})";

ConfigRow latent_keys(const ConfigRow& pairs) {
  return all_of({decoder_keys(), fixed(kLatent, true), key(kHeads),
                 ConfigRow{read_latent_heads, write_latent_heads}, key(kLatentRank),
                 key(kUnrotatedDim), key(kRotatedDim), key(kValueDim), pairs, attention_bias(),
                 rope_keys(), silu()});
}

// transformers ignores the three keys of one value. The releases' own code reads them, and with
// engines looks for them in DeepSeek's configs, where they are `written`.
ConfigRow expert_keys(bool written, std::string_view count_keys) {
  return all_of({only("scoring_func", R"("sigmoid")", written),
                 only("topk_method", R"("noaux_tc")", written), only("moe_layer_freq", "1"),
                 fixed(kScoring, std::string("sigmoid")), key(kExperts, count_keys),
                 key(kExpertWidth), ConfigRow{read_counts, write_counts}, key(kExpertsPerToken),
                 key(kNormalizeTopK), key(kRoutedScale), key(kExpertGroups), key(kGroupsPerToken)});
}

std::optional<PerLayer> read_layer_words(const Json& config, std::string_view name,
                                         std::string_view words, const Settings& settings) {
  const Json* list = find_value(config, name);
  if (list == nullptr) return std::nullopt;
  if (!list->is_array() || std::ssize(*list) < settings[kLayers]) {
    fail("'{}' should list {} layers, as 'num_hidden_layers' says, but is {}", name,
         settings[kLayers], json_brief(*list));
  }
  const std::vector known = words_of(words);
  PerLayer pattern = in_every_layer(settings, 0);
  for (size_t layer = 0; layer < pattern.size(); ++layer) {
    const auto found = std::ranges::find(known, json_as<std::string>((*list)[layer], name));
    if (found == known.end()) {
      fail("'{}' has {}, which is none of: {}", name, json_brief((*list)[layer]), words);
    }
    pattern[layer] = found - known.begin();
  }
  return pattern;
}

Json layer_words(const PerLayer& pattern, std::string_view words) {
  const std::vector known = words_of(words);
  Json list = Json::array();
  for (const int64_t number : pattern) list.push_back(known.at(static_cast<size_t>(number)));
  return list;
}

Family deepseek_v3() {
  return {
      .model_type = "deepseek_v3",
      .class_name = "DeepseekV3ForCausalLM",
      .modules = {&modules::decoder(), &modules::latent_attention(), &modules::rope(),
                  &modules::mlp(), &modules::moe(), &modules::mtp()},
      .defaults = R"({
        "max_position_embeddings": 4096, "rms_norm_eps": 1e-6, "first_k_dense_replace": 3,
        "n_shared_experts": 1, "num_experts_per_tok": 8, "norm_topk_prob": true,
        "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4, "rope_interleave": true})",
      .config = {latent_keys(key(kInterleavedRotary)), expert_keys(true)},
      .hf = usual_names(),
      .experts = usual_experts(),
      .megatron = {.code = "megatron.bridge.models.deepseek.deepseek_provider. "
                           "megatron.bridge.models.deepseek.attention."},
      .presets = {{"deepseek-v3", kReleasedLatent, R"({
                     "vocab_size": 129280, "num_attention_heads": 128, "n_routed_experts": 256,
                     "num_nextn_predict_layers": 1, "max_position_embeddings": 163840,
                     "rope_scaling": {"rope_type": "yarn", "factor": 40, "mscale": 1,
                       "mscale_all_dim": 1, "original_max_position_embeddings": 4096}})"},
                  {"tiny-deepseek-v3", kTinyLatent,
                   R"({"n_group": 3, "topk_group": 2, "num_nextn_predict_layers": 1})"}},
  };
}

Family kimi_k2() {
  Family kimi = deepseek_v3();
  kimi.model_type = "kimi_k2";
  kimi.megatron.code = "megatron.bridge.models.kimi.kimi_provider.";
  kimi.presets = {{"kimi-k2", kReleasedLatent, R"({
                     "vocab_size": 163840, "num_attention_heads": 64, "n_routed_experts": 384,
                     "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1,
                     "routed_scaling_factor": 2.827, "rope_theta": 50000,
                     "max_position_embeddings": 131072,
                     "rope_scaling": {"rope_type": "yarn", "factor": 32, "mscale": 1,
                       "mscale_all_dim": 1, "beta_fast": 1,
                       "original_max_position_embeddings": 4096}})"},
                  {"tiny-kimi-k2", kTinyLatent, R"({"n_group": 1, "topk_group": 1})"}};
  return kimi;
}

Family glm4_moe() {
  return {
      .model_type = "glm4_moe",
      .class_name = "Glm4MoeForCausalLM",
      .modules = {&modules::decoder(), &modules::attention(), &modules::rope(), &modules::mlp(),
                  &modules::moe(), &modules::mtp()},
      .defaults = R"({
        "num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
        "first_k_dense_replace": 1, "n_shared_experts": 1, "num_experts_per_tok": 8,
        "norm_topk_prob": true, "routed_scaling_factor": 1, "n_group": 1, "topk_group": 1})",
      .config = {decoder_keys(), head_keys(), rope_keys(0.5), silu(), key(kQkvBias),
                 key(kQkNorm, "use_qk_norm"), expert_keys(false)},
      .hf = usual_names(),
      .experts = usual_experts(),
      .megatron = {.code = "megatron.bridge.models.glm.glm45_provider."},
      .presets = {{"glm-4.5", kReleasedGlm, R"({
                     "num_hidden_layers": 92, "hidden_size": 5120, "intermediate_size": 12288,
                     "moe_intermediate_size": 1536, "n_routed_experts": 160,
                     "first_k_dense_replace": 3, "routed_scaling_factor": 2.5,
                     "use_qk_norm": true})"},
                  {"glm-4.5-air", kReleasedGlm, R"({
                     "num_hidden_layers": 46, "hidden_size": 4096, "intermediate_size": 10944,
                     "moe_intermediate_size": 1408, "n_routed_experts": 128})"},
                  {"tiny-glm-4.5", kTiny, R"({
                     "n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 48,
                     "attention_bias": true, "use_qk_norm": true, "num_nextn_predict_layers": 1})"}},
  };
}

}  // namespace reloom::family

#include <algorithm>

#include "base/choice.h"
#include "models/config.h"
#include "models/families/rows.h"

namespace reloom::family {
namespace {

constexpr const char* kHyDenseCount = "first_k_dense_replace";

// transformers reads only the list, and the engines and Automodel only the count.
void read_hy_layers(const Json& config, Settings& s) {
  PerLayer mlps = in_every_layer(s, kExpertMlp);
  std::fill_n(mlps.begin(), std::min(read_count(config, kHyDenseCount), s[kLayers]), kDenseMlp);
  s.set(kMoeLayers, mlps);
  mlp_layer_types().read(config, s);
  s.set(kSharedWidth, read_count(config, "num_shared_experts") * s[kExpertWidth]);
}

void write_hy_layers(const Settings& s, Json& config) {
  const PerLayer mlps = s[kMoeLayers];
  mlp_layer_types().write(s, config);
  config[kHyDenseCount] = std::ranges::count(mlps, kDenseMlp);
  if (!std::ranges::is_sorted(mlps)) config.erase(kHyDenseCount);
  config["num_shared_experts"] = s[kSharedWidth] / std::max<int64_t>(s[kExpertWidth], 1);
  config["expert_hidden_dim"] = s[kExpertWidth];
}

// transformers ignores these keys. The engines or Automodel build other parameters by them.
std::string beyond_hy(const Json& config) {
  return first_departure(config, R"({"qk_norm": true, "moe_router_enable_expert_bias": true})");
}

}  // namespace

Family hy_v3() {
  std::vector<ExpertRows> experts = usual_experts();
  experts[0].places.insert(
      experts[0].places.end(),
      {{"mlp.router.gate.* mlp.gate.*", "router"},
       {"mlp.expert_bias mlp.e_score_correction_bias", "router.correction"},
       {"mlp.shared_mlp.gate_proj.* mlp.shared_experts.gate_proj.*", "shared.gate"},
       {"mlp.shared_mlp.up_proj.* mlp.shared_experts.up_proj.*", "shared.up"},
       {"mlp.shared_mlp.down_proj.* mlp.shared_experts.down_proj.*", "shared.down"}});
  experts[1].places.push_back({"mlp.e_score_correction_bias", "router.correction"});
  Places names = usual_names({{"final_layernorm.*", "mtp.final_norm"}});
  std::erase_if(names, [](const Place& place) {
    return place.parts == "mtp.embedding" || place.parts == "mtp.head";
  });
  return {
      .model_type = "hy_v3",
      .class_name = "HYV3ForCausalLM",
      .modules = {&modules::decoder(), &modules::attention(), &modules::rope(), &modules::mlp(),
                  &modules::moe(), &modules::mtp()},
      .defaults = R"({
        "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5, "default_theta": 11158840, "first_k_dense_replace": 1,
        "num_experts_per_tok": 8, "num_shared_experts": 1, "router_scaling_factor": 2.826})",
      .config = {llama_keys(), attention_bias(), fixed(kQkNorm, true), key(kMlpBias),
                 fixed(kUnbiasedExperts, true), key(kExperts, "num_experts num_local_experts"),
                 key(kExpertWidth, "moe_intermediate_size expert_hidden_dim"),
                 ConfigRow{read_hy_layers, write_hy_layers}, key(kExpertsPerToken),
                 key(kRoutedScale, "router_scaling_factor"), fixed(kNormalizeTopK, true),
                 fixed(kScoring, std::string("sigmoid")), fixed(kF32Router, true),
                 // transformers assumes these, and the engines take them for false if absent.
                 only("qk_norm", "true", true), only("route_norm", "true", true),
                 only("moe_router_use_sigmoid", "true", true),
                 only("moe_router_enable_expert_bias", "true", true)},
      .beyond = beyond_hy,
      .hf = names,
      .experts = experts,
      .megatron = {.lacking_slime = "slime has no model for it", .provider = R"({
                     "autocast_dtype": {"_target_": "torch.bfloat16", "_call_": false},
                     "moe_router_load_balancing_type": "none", "moe_aux_loss_coeff": 0.0,
                     "moe_router_bias_update_rate": 0})"},
      .presets = {{"hy3", "{}", R"({
                     "num_hidden_layers": 80, "vocab_size": 120832, "hidden_size": 4096,
                     "intermediate_size": 13312, "num_attention_heads": 64, "num_experts": 192,
                     "moe_intermediate_size": 1536, "max_position_embeddings": 262144,
                     "num_nextn_predict_layers": 1})"},
                  {"tiny-hy3", kTiny, R"({
                     "num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 48,
                     "num_nextn_predict_layers": 1})"}},
  };
}

}  // namespace reloom::family

#include "models/config.h"
#include "models/families/rows.h"

namespace reloom::family {
namespace {

// `rotary_dim` is the share unless one is stated. Megatron-Bridge reads nothing else.
void read_minimax_rope(const Json& config, Settings& s) {
  const bool stated = find_value(config, "rotary_dim") != nullptr;
  const int64_t rotated = stated ? read_size(config, "rotary_dim") : s[kHeadDim];
  rope_keys(static_cast<double>(rotated) / static_cast<double>(s[kHeadDim])).read(config, s);
}

void write_minimax_rope(const Settings& s, Json& config) {
  rope_keys(1).write(s, config);
  config["rotary_dim"] = rotary_dim(s[kHeadDim], s[kRotaryShare]);
}

// transformers ignores these keys. The release's own code or vLLM builds other parameters by them.
std::string beyond_minimax(const Json& config) {
  return first_departure(config, R"({"use_qk_norm": true, "qk_norm_type": "per_layer",
                                     "use_routing_bias": true, "attention_bias": false})");
}

}  // namespace

Family minimax_m2() {
  std::vector<ExpertRows> experts = usual_experts();
  experts[0].places = {{"block_sparse_moe.gate.*", "router"},
                       {"block_sparse_moe.e_score_correction_bias", "router.correction"},
                       {"block_sparse_moe.experts.{}.w1.*", "experts.gate"},
                       {"block_sparse_moe.experts.{}.w3.*", "experts.up"},
                       {"block_sparse_moe.experts.{}.w2.*", "experts.down"}};
  experts[1].places.push_back({"mlp.e_score_correction_bias", "router.correction"});
  return {
      .model_type = "minimax_m2",
      .class_name = "MiniMaxM2ForCausalLM",
      .modules = {&modules::decoder(), &modules::attention(), &modules::rope(), &modules::mlp(),
                  &modules::moe()},
      .defaults = R"({
        "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 196608,
        "rms_norm_eps": 1e-6, "default_theta": 5e6, "num_experts_per_tok": 8})",
      .config = {decoder_keys(), head_keys(), ConfigRow{read_minimax_rope, write_minimax_rope},
                 silu(), fixed(kQkNorm, true), fixed(kWideQkNorm, true),
                 only("use_qk_norm", "true", true), only("sliding_window", "null"),
                 experts_everywhere("num_local_experts num_experts"),
                 only("scoring_func", R"("sigmoid")", true), only("use_routing_bias", "true", true),
                 fixed(kScoring, std::string("sigmoid")), fixed(kNormalizeTopK, true),
                 fixed(kF32Router, true)},
      .beyond = beyond_minimax,
      .hf = usual_names(),
      .experts = experts,
      .megatron = {.lacking_slime =
                       "Reloom knows only Megatron-Bridge's spec for its norms of q and k",
                   .places = wide_norm_places(),
                   .code = "megatron.bridge.models.minimax_m2.",
                   .provider = R"({
                     "autocast_dtype": {"_target_": "torch.bfloat16", "_call_": false},
                     "moe_router_load_balancing_type": "aux_loss", "moe_aux_loss_coeff": 0.001})",
                   .provider_keys = {{"moe_aux_loss_coeff", "router_aux_loss_coef"}},
                   .finish_run_config =
                       [](const Json&, Json& model) {
                         model["transformer_layer_spec"] = reference_to(kWideNormSpec);
                       }},
      .presets = {{"minimax-m2", "{}", R"({
                     "num_hidden_layers": 62, "vocab_size": 200064, "hidden_size": 3072,
                     "intermediate_size": 1536, "num_attention_heads": 48, "rotary_dim": 64,
                     "num_local_experts": 256})"},
                  {"tiny-minimax-m2", kTiny, R"({"rotary_dim": 8, "num_local_experts": 12,
                                                 "num_experts_per_tok": 3})"}},
  };
}

}  // namespace reloom::family

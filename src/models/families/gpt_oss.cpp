#include "codecs/mxfp4.h"
#include "models/config.h"
#include "models/families/rows.h"

namespace reloom::family {
namespace {

constexpr std::string_view kReleased = R"({
  "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_attention_heads": 64,
  "quantization_config": {"quant_method": "mxfp4"}})";

void read_alternating(const Json& /*config*/, Settings& s) {
  PerLayer types = in_every_layer(s, kFullAttention);
  for (size_t layer = 0; layer < types.size(); layer += 2) types[layer] = kSlidingAttention;
  s.set(kLayerTypes, types);
}

void read_window(const Json& config, Settings& s) {
  if (has_sliding_layers(s)) s.set(kWindow, read_size(config, kWindow.name));
}

void write_rest(const Settings& s, Json& config) {
  if (s[kWindow] != 0) config[kWindow.name] = s[kWindow];
  config.emplace("hidden_act", "silu");
  // transformers ignores this twin, but engines have read it.
  if (config.contains("experts_per_token")) config["experts_per_token"] = s[kExpertsPerToken];
  // Here null would mean the released models' YaRN.
  if (!has_foreign_rope(s) && s[kRopeType] == "default") {
    config[kRopeScaling] = {{"rope_type", "default"}};
  }
}

// Gate and up alternate in every form.
ExpertRows experts_as(ExpertForm form, std::string_view router, Place gate_up, Place down) {
  gate_up.parts = "experts.gate experts.up";
  gate_up.alternating = true;
  down.parts = "experts.down";
  gate_up.transposed = down.transposed = form != ExpertForm::kPacked;
  return {form,
          {{router, "router"},
           gate_up,
           down,
           {.names = "mlp.experts.gate_up_proj_bias",
            .parts = "experts.gate.bias experts.up.bias",
            .alternating = true},
           {"mlp.experts.down_proj_bias", "experts.down.bias"}}};
}

}  // namespace

Family gpt_oss() {
  return {
      .model_type = "gpt_oss",
      .class_name = "GptOssForCausalLM",
      .modules = {&modules::decoder(), &modules::attention(), &modules::rope(), &modules::mlp(),
                  &modules::moe()},
      .defaults = R"({
        "num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5, "default_theta": 150000, "sliding_window": 128,
        "attention_bias": true, "swiglu_limit": 7, "num_experts_per_tok": 4,
        "default_rope": {"rope_type": "yarn", "factor": 32, "truncate": false,
                         "original_max_position_embeddings": 4096}})",
      .config = {decoder_keys(), head_keys(), rope_keys(), ConfigRow{read_alternating},
                 layer_types(always), ConfigRow{read_window, write_rest}, attention_bias(),
                 fixed(kSinks, true), fixed(kClamped, true), key(kSwiGluLimit),
                 only("swiglu_alpha", "1.702"), fixed(kMlpBias, true),
                 experts_everywhere("num_local_experts num_experts"), fixed(kNormalizeTopK, true),
                 fixed(kRouterBias, true)},
      .hf = usual_names(),
      .experts = {experts_as(ExpertForm::kSaved, "mlp.router.*", {"mlp.experts.gate_up_proj"},
                             {"mlp.experts.down_proj"}),
                  experts_as(ExpertForm::kPacked, "mlp.router.*",
                             {.names = "mlp.experts.gate_up_proj", .codec = mxfp4_codec},
                             {.names = "mlp.experts.down_proj", .codec = mxfp4_codec}),
                  experts_as(ExpertForm::kAutomodel, "mlp.gate.*",
                             {"mlp.experts.gate_and_up_projs"}, {"mlp.experts.down_projs"}),
                  // As llm-compressor writes them. No loader takes these.
                  {ExpertForm::kApart,
                   {{"mlp.router.*", "router"},
                    {"mlp.experts.{}.gate_proj.*", "experts.gate"},
                    {"mlp.experts.{}.up_proj.*", "experts.up"},
                    {"mlp.experts.{}.down_proj.*", "experts.down"}}}},
      .megatron = {.code = "megatron.bridge.models.gpt_oss.",
                   .provider = R"({"bias_activation_fusion": true, "moe_aux_loss_coeff": 0.001,
                                   "moe_router_load_balancing_type": "none"})",
                   .provider_keys = {{"moe_aux_loss_coeff", "router_aux_loss_coef"}}},
      .presets = {{"gpt-oss-20b", kReleased,
                   R"({"num_hidden_layers": 24, "num_local_experts": 32})"},
                  {"gpt-oss-120b", kReleased,
                   R"({"num_hidden_layers": 36, "num_local_experts": 128})"},
                  {"tiny-gpt-oss", kTiny, R"({
                     "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8,
                     "quantization_config": {"quant_method": "mxfp4"}})"}},
  };
}

}  // namespace reloom::family

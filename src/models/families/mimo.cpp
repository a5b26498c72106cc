#include <algorithm>

#include "base/checked.h"
#include "base/json.h"
#include "models/families/mimo_keys.h"
#include "models/modules/two_layer_types.h"

namespace reloom::family {
namespace {

bool is_mtp_layer(const Settings& s, int layer) { return layer >= s[kLayers]; }

// The release's keys have more rows of scales than their blocks need, under a config that
// declares the usual FP8. Its readers disagree on which rows each scale is for.
bool has_blocks_by_head(const Container& container, const Json& settings) {
  const Json* block = find_value(settings, "weight_block_size");
  if (block == nullptr || !block->is_array() || block->empty()) return false;
  const int64_t rows = std::max<int64_t>(json_as<int64_t>(block->front(), "weight_block_size"), 1);
  return std::ranges::any_of(container, [&](const auto& entry) {
    const auto& [name, keys] = entry;
    if (!name.ends_with(".k_proj.weight") || keys.shape.size() != 2) return false;
    const auto scales = container.find(name + "_scale_inv");
    return scales != container.end() && scales->second.shape.size() == 2 &&
           scales->second.shape[0] > ceil_div(keys.shape[0], rows) &&
           scales->second.shape[1] == ceil_div(keys.shape[1], rows);
  });
}

Places mimo_names() {
  Places names =
      usual_names({{"self_attn.attention_sink_bias self_attn.sinks", "attention.sinks"},
                   {.names = "pre_mlp_layernorm.*", .parts = "mlp.norm", .when = is_mtp_layer},
                   {"final_layernorm.*", "mtp.final_norm"}});
  std::erase_if(names, [](const Place& row) {
    return row.parts == "mtp.embedding" || row.parts == "mtp.head";
  });
  return names;
}

std::vector<ExpertRows> mimo_experts() {
  std::vector<ExpertRows> forms = usual_experts();
  std::ranges::find(forms, ExpertForm::kInMemory, &ExpertRows::form)
      ->places.push_back({"self_attn.sinks self_attn.attention_sink_bias", "attention.sinks"});
  return forms;
}

}  // namespace

Family mimo_v2_flash() {
  return {
      .model_type = "mimo_v2_flash",
      .class_name = "MiMoV2FlashForCausalLM",
      .modules = {&modules::decoder(), &modules::attention(), &modules::rope(),
                  &modules::sliding_rope(), &modules::mlp(), &modules::moe(), &modules::mtp(),
                  &modules::mimo_provider()},
      .defaults = R"({
        "num_key_value_heads": 4, "head_dim": 192, "v_head_dim": 128, "sliding_window": 129,
        "max_position_embeddings": 131072, "attention_value_scale": 0.707, "n_group": 1,
        "topk_group": 1, "num_experts_per_tok": 8, "norm_topk_prob": true})",
      .config = {in_both_spellings({decoder_keys(),
                                    head_keys(),
                                    key(kSlidingKvHeads),
                                    key(kValueWidth, "v_head_dim"),
                                    key(kValueScale),
                                    key(kQkvBias),
                                    fixed(kSlidingSinks, true),
                                    layer_types(always),
                                    mlp_layer_types(),
                                    rope_by_layer_type(0.334),
                                    silu(),
                                    fixed(kLightMtp, true),
                                    fixed(kF32Router, true),
                                    only("scoring_func", R"("sigmoid")", true),
                                    only("topk_method", R"("noaux_tc")", true),
                                    fixed(kScoring, std::string("sigmoid")),
                                    key(kExperts, "n_routed_experts num_local_experts"),
                                    key(kExpertWidth),
                                    key(kExpertsPerToken),
                                    key(kNormalizeTopK),
                                    key(kRoutedScale),
                                    key(kExpertGroups),
                                    key(kGroupsPerToken)})},
      .beyond = beyond_mimo,
      .has_other_planes = has_blocks_by_head,
      .hf = mimo_names(),
      .experts = mimo_experts(),
      .stems = {{{.layers = "model.layers."}, {.layers = "model.mtp.layers."}}},
      .megatron = {.lacking_slime = kOnlyBridgeBuilds,
                   .one_spec = true,
                   .code = "megatron.bridge.models.mimo_v2_flash.",
                   .provider = R"({"moe_router_load_balancing_type": "none",
        "moe_router_pre_softmax": true, "_target_":
        "megatron.bridge.models.mimo_v2_flash.mimo_v2_flash_provider.MiMoV2FlashModelProvider",
        "transformer_layer_spec": {"_call_": false, "_target_":
        "megatron.bridge.models.mimo_v2_flash.modeling_mimo_v2_flash.mimo_v2_flash_layer_spec"}})"},
      .presets = {{"mimo-v2-flash", "{}", R"({
                     "num_hidden_layers": 48, "vocab_size": 152576, "hidden_size": 4096,
                     "intermediate_size": 16384, "num_attention_heads": 64, "n_routed_experts": 256,
                     "moe_intermediate_size": 2048, "sliding_window_size": 128,
                     "max_position_embeddings": 262144, "num_nextn_predict_layers": 3})"},
                  {"tiny-mimo-v2-flash", kTiny, R"({
                     "head_dim": 24, "v_head_dim": 16, "sliding_window_size": 8,
                     "n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 48,
                     "num_nextn_predict_layers": 1})"}},
  };
}

}  // namespace reloom::family

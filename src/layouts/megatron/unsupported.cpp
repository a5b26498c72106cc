#include "layouts/megatron/unsupported.h"

#include <algorithm>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/made_once.h"
#include "base/text.h"
#include "layouts/megatron/hybrid.h"
#include "models/family.h"
#include "models/launch.h"

namespace reloom {
namespace {

struct Feature {
  const char* description;
  std::vector<const char*> switches;   // In every spelling, old ones included.
  std::vector<Json> off = {false, 0};  // Besides None.
};

// Only switches are listed. Trainers also store the sizes of features that are off, such as
// kv_lora_rank, and those say nothing.
const std::vector<Feature>& model_features() {
  return made_once([] {
    return std::vector<Feature>{
        {"a norm other than RMSNorm", {"normalization"}, {"RMSNorm"}},
        {"norm weights centred on zero", {"apply_layernorm_1p", "layernorm_zero_centered_gamma"}},
        {"a residual taken after the norm", {"apply_residual_connection_post_layernorm"}},
        {"norms after attention or the MLP", {"post_self_attn_layernorm", "post_mlp_layernorm"}},
        {"several residual streams",
         {"enable_mhc_connections", "enable_hyper_connections", "wide_residual"}},
        {"interleaved rotary pairs", {"rotary_interleaved"}},
        {"layers without rotation", {"no_rope_freq"}},
        {"an L2 norm of q and k", {"qk_l2_norm"}},
        {"a gate on attention's output", {"attention_output_gate", "use_gated_attention"}},
        {"capped logits", {"attn_logit_softcapping", "final_logit_softcapping"}},
        {"linear or sparse attention", {"experimental_attention_variant", "linear_attention_type"}},
        {"layers of different sizes",
         {"heterogeneous_block_specs", "heterogeneous_layers_config_path",
          "heterogeneous_layers_config_encoded_json"}},
        {"muP scaling", {"use_mup"}},
        {"muP scaling", {"mup_embedding_mult", "mup_output_mult"}, {1}},
        {"another activation",
         {"squared_relu", "openai_gelu", "situ_glu", "activation_func_tanh_clamp_scale",
          "activation_func_tanh_clamp_scale_linear"}},
        {"a custom layer spec",
         {"spec"},
         {Json::array({"local"}),
          Json::array({"megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec"}),
          Json::array({"megatron.core.models.mamba.mamba_layer_specs", "mamba_stack_spec"})}},
        {"a model described in another file", {"yaml_cfg"}},
        {"adapters, which must be merged first", {"peft", "lora_rank"}},
    };
  });
}

// These do nothing in a model without experts.
const std::vector<Feature>& expert_features() {
  return made_once([] {
    return std::vector<Feature>{
        {"routing within groups of devices", {"moe_router_topk_limited_devices"}},
        {"balancing that changes the routing",
         {"moe_router_load_balancing_type"},
         {"none", "aux_loss", "seq_aux_loss", "global_aux_loss", "noaux_tc"}},
        {"routing that ignores the router",
         {"moe_num_hash_layers", "moe_router_force_load_balancing", "moe_router_force_biased"}},
        {"router weights applied to the experts' input", {"moe_apply_probs_on_input"}},
        {"a gate on the shared experts", {"moe_shared_expert_gate"}},
        {"experts in a latent space", {"moe_latent_size"}},
        {"shortcut-connected experts", {"moe_shortcut_connection"}},
        {"gate and up rows in alternating blocks, which only some versions of Megatron-LM undo "
         "when they save, leaving no mark",
         {"moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size"}},
    };
  });
}

bool is_off(const Feature& feature, const Json& value) {
  if (std::ranges::find(feature.off, value) != feature.off.end()) return true;
  return value.is_array() && std::all_of(value.begin(), value.end(),
                                         [&](const Json& item) { return is_off(feature, item); });
}

bool is_claimed(std::string_view field, std::span<const Module* const> modules) {
  return std::ranges::any_of(modules, [&](const Module* module) {
    return std::ranges::count(words_of(module->claims), field) > 0 ||
           std::ranges::any_of(module->settings, [&](const SettingRow& row) {
             return row.setting != nullptr && row.field == field;
           });
  });
}

std::vector<std::string> unclaimed_fields(const Json& fields, const Family* family) {
  const std::vector<const Module*> modules = modules_to_compare(family);
  std::vector<std::string> found;
  const auto search = [&](const std::vector<Feature>& features) {
    for (const Feature& feature : features) {
      for (const char* name : feature.switches) {
        const Json* value = find_value(fields, name);
        if (value == nullptr || is_off(feature, *value) || is_claimed(name, modules)) continue;
        found.push_back(describe_field(name, *value, feature.description));
      }
    }
  };
  search(model_features());
  if (family == nullptr || family->megatron.hybrid == FamilyInMegatron::Hybrid::kNo) {
    search({{"a hybrid model",
             {"is_hybrid_model", "hybrid_layer_pattern", "hybrid_override_pattern"}}});
  }
  // A dense model stores these unused. Settings that leave the layers out may be an MoE model's.
  if (find_value(fields, "num_layers") == nullptr ||
      optional_value<std::int64_t>(fields, "num_moe_experts").value_or(0) != 0) {
    search(expert_features());
  }
  return found;
}

bool takes_fields(const Family& family, const Json& fields) {
  return unclaimed_fields(fields, &family).empty() && has_stated_layers(fields, family);
}

}  // namespace

bool has_own_switches(const Json& fields, const Family& family) {
  return !unclaimed_fields(fields, nullptr).empty() && takes_fields(family, fields);
}

void refuse_unclaimed_fields(const Json& fields, const Family* family) {
  const std::vector<std::string> found = unclaimed_fields(fields, family);
  if (found.empty()) return;
  std::vector<std::string> takers;
  for (const Family& other : family == nullptr ? families() : std::span<const Family>()) {
    if (takes_fields(other, fields)) takers.emplace_back(other.model_type);
  }
  if (takers.empty()) refuse_fields(found);
  fail(
      "{}. Families such as {} have this, but a checkpoint's settings alone do not name one. Pass "
      "--config with the Hugging Face model that it was trained from",
      join(found, "; "), list_some(takers));
}

}  // namespace reloom

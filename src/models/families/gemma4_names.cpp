#include "models/families/gemma.h"

namespace reloom {
namespace {

bool has_no_experts(const Settings& s, int layer) { return !is_moe_layer(s, layer); }

}  // namespace

Places gemma4_names(Places towers) {
  towers.insert(
      towers.end(),
      {{"embed_tokens_per_layer.*", "inputs.embedding"},
       {"per_layer_model_projection.*", "inputs.projection"},
       {"per_layer_projection_norm.*", "inputs.norm"},
       {"per_layer_input_gate.*", "input.gate"},
       {"per_layer_projection.*", "input.out"},
       {"post_per_layer_input_norm.*", "input.post_norm"},
       {"layer_scalar", "scale"},
       {"pre_feedforward_layernorm.*", "shared.norm"},
       {"mlp.gate_proj.*", "shared.gate"},
       {"mlp.up_proj.*", "shared.up"},
       {"mlp.down_proj.*", "shared.down"},
       {"post_feedforward_layernorm_1.*", "shared.post_norm"},
       {.names = "pre_feedforward_layernorm_2.*", .parts = "mlp.norm", .when = is_moe_layer},
       {"post_feedforward_layernorm_2.*", "experts.post_norm"},
       {"router.proj.*", "router"},
       {"router.scale", "router.norm"},
       {"router.per_expert_scale", "router.factors"}});
  return gemma_names("/lm_head.*", std::move(towers));
}

Places gemma4_places() {
  return {{.names = "input_layernorm.*", .parts = "attention.norm", .when = has_no_experts},
          {.names = "post_self_attn_layernorm.*",
           .parts = "attention.post_norm",
           .when = has_no_experts},
          {"pre_mlp_layernorm.*", "mlp.norm"},
          {.names = "post_mlp_layernorm.*", .parts = "mlp.post_norm", .when = has_no_experts},
          {"post_ffn_layernorm.*", "mlp.post_norm"}};
}

}  // namespace reloom

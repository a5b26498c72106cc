#include "models/modules/side_by_side.h"

#include "base/made_once.h"
#include "models/builder.h"
#include "models/module.h"

namespace reloom {
namespace {

void build_side_by_side(const Settings& s, ModelBuilder& model) {
  for (const char* name : {"router.norm", "shared.norm", "shared.post_norm", "experts.post_norm"}) {
    model.norm(name, s[kHidden]);
  }
  model.norm("router.factors", s[kExperts]);
}

}  // namespace

const Module& modules::side_by_side() {
  return made_once([] {
    return Module{
        .name = "MLP beside the experts",
        .when = has_moe_layers,
        .in_layer = is_moe_layer,
        .extends = true,
        .build = build_side_by_side,
        .megatron = {{"mlp.router.scale", "router.norm"},
                     {"mlp.router.per_expert_scale", "router.factors"},
                     {"pre_shared_expert_layernorm.*", "shared.norm"},
                     {"mlp.post_shared_expert_layernorm.*", "shared.post_norm"},
                     {"mlp.post_moe_layernorm.*", "experts.post_norm"}},
    };
  });
}

}  // namespace reloom

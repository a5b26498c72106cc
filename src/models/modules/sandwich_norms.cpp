#include "models/modules/sandwich_norms.h"

#include "base/made_once.h"
#include "models/builder.h"
#include "models/module.h"

namespace reloom {
namespace {

void build_sandwich_norms(const Settings& s, ModelBuilder& model) {
  model.norm("attention.post_norm", s[kHidden]);
  model.norm("mlp.post_norm", s[kHidden]);
}

}  // namespace

const Module& modules::sandwich_norms() {
  return made_once([] {
    return Module{
        .name = "sandwich norms",
        .in_layer = [](const Settings&, int) { return true; },
        .extends = true,
        .build = build_sandwich_norms,
        .megatron = {{"self_attention.linear_proj.post_layernorm.*", "attention.post_norm"},
                     {"mlp.linear_fc2.post_layernorm.*", "mlp.post_norm"}},
        .extra_state = {{"self_attention.linear_proj.post_layernorm", "attention.post_norm"},
                        {"mlp.linear_fc2.post_layernorm", "mlp.down"}},
    };
  });
}

}  // namespace reloom

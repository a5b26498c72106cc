#include "models/modules/latent_experts.h"

#include "base/made_once.h"
#include "models/builder.h"
#include "models/module.h"

namespace reloom {
namespace {

void build_latent_experts(const Settings& s, ModelBuilder& model) {
  if (s[kExpertLatent] == 0) return;
  model.matrix("latent.in", s[kExpertLatent], s[kHidden], {.bias = s[kMlpBias]});
  model.matrix("latent.out", s[kHidden], s[kExpertLatent], {.bias = s[kMlpBias]});
}

}  // namespace

const Module& modules::latent_experts() {
  return made_once([] {
    return Module{
        .name = "latent experts",
        .when = has_moe_layers,
        .in_layer = is_moe_layer,
        .extends = true,
        .build = build_latent_experts,
        .settings = {{&kExpertLatent, "moe_latent_size", "--moe-latent-size",
                      SettingRow::kOffIfAbsent | SettingRow::kOnlyIfOn}},
        .megatron = {{"mlp.fc1_latent_proj.*", "latent.in"},
                     {"mlp.fc2_latent_proj.*", "latent.out"}},
        .extra_state = {{"mlp.fc1_latent_proj", "latent.in"},
                        {"mlp.fc2_latent_proj", "latent.out"}},
    };
  });
}

}  // namespace reloom

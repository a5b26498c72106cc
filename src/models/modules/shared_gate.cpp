#include "models/modules/shared_gate.h"

#include "base/made_once.h"
#include "models/builder.h"
#include "models/module.h"

namespace reloom {
namespace {

void build_shared_gate(const Settings& s, ModelBuilder& model) {
  model.matrix("shared.weigher", 1, s[kHidden], {Use::kMatrix});
}

}  // namespace

const Module& modules::shared_gate() {
  return made_once([] {
    return Module{
        .name = "gated shared expert",
        .when = has_moe_layers,
        .in_layer = is_moe_layer,
        .extends = true,
        .build = build_shared_gate,
        .settings = {{&kSharedGate, "moe_shared_expert_gate", "--moe-shared-expert-gate",
                      SettingRow::kOffIfAbsent}},
        .megatron = {{"mlp.shared_experts.gate_weight", "shared.weigher"}},
    };
  });
}

}  // namespace reloom

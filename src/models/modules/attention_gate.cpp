#include "models/modules/attention_gate.h"

#include "base/made_once.h"
#include "models/builder.h"
#include "models/module.h"

namespace reloom {
namespace {

void build_attention_gate(const Settings& s, ModelBuilder& model) {
  model.matrix("attention.gate", s[kHeads] * s[kHeadDim], s[kHidden], {.bias = s[kQkvBias]});
}

}  // namespace

const Module& modules::attention_gate() {
  return made_once([] {
    return Module{
        .name = "attention gate",
        .in_layer = has_attention,
        .extends = true,
        .build = build_attention_gate,
        .settings = {{&kOutputGate, "attention_output_gate", "--attention-output-gate",
                      SettingRow::kOffIfAbsent}},
        .megatron = attention().megatron,
    };
  });
}

}  // namespace reloom

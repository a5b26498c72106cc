// What MiMo-V2-Flash adds to attention, as Megatron-Bridge's provider states it.

#include "base/error.h"
#include "base/made_once.h"
#include "models/module.h"
#include "models/modules/two_layer_types.h"

namespace reloom {
namespace {

void respell_mimo(Json& fields) {
  respell_layer_types(fields, "hybrid_attention_pattern");
  if (find_value(fields, "full_attn_num_query_groups") != nullptr) {
    rename_field(fields, "full_attn_num_query_groups", "num_query_groups");
  }
  // The provider sets the first for each layer, and builds a RoPE without the second.
  for (const char* unused : {"softmax_type", "rope_scaling"}) fields.erase(unused);
}

void write_mimo_fields(const Settings& s, Launch& launch) {
  write_layer_types(s, launch);
  launch.fields.update(
      {{"hybrid_attention_pattern", s[kLayerTypes]}, {"full_attn_num_query_groups", s[kKvHeads]}});
  require_rope_of_provider(s, false, launch);
  refuse_ignored(s[kTurningShare] != 1, "proportional RoPE", launch);
  if (!s[kWindowBesideSelf]) return;
  launch.notes.push_back(
      fmt::format("Megatron-Bridge's sliding layers see {} tokens, as vLLM's do; transformers' and "
                  "Reloom's see "
                  "one more",
                  s[kWindow]));
}

}  // namespace

const Module& modules::mimo_provider() {
  using Row = SettingRow;
  return made_once([] {
    return Module{
        .name = "sizes and sinks by layer type, and narrow values",
        .settings = {{&kSlidingKvHeads, "swa_num_query_groups"},
                     {&kValueWidth, "v_head_dim"},
                     {&kValueScale, "attention_value_scale", "", Row::kOffIfAbsent},
                     {&kWindowBesideSelf, "", "", Row::kOptional, has_sliding_layers}},
        .respell = respell_mimo,
        .write_fields = write_mimo_fields,
    };
  });
}

}  // namespace reloom

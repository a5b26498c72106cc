#include "models/modules/layer_inputs.h"

#include "base/made_once.h"
#include "models/builder.h"
#include "models/module.h"

namespace reloom {
namespace {

void build_layer_embeddings(const Settings& s, ModelBuilder& model) {
  if (!has_layer_inputs(s)) return;
  const int64_t all = s[kLayers] * s[kLayerInputWidth];
  model.matrix("inputs.embedding", s[kLayerInputVocab], all, {Use::kEmbedding});
  model.matrix("inputs.projection", all, s[kHidden], {Use::kMatrix});
  model.norm("inputs.norm", s[kLayerInputWidth]);
}

void build_layer_inputs(const Settings& s, ModelBuilder& model) {
  if (has_layer_inputs(s)) {
    model.matrix("input.gate", s[kLayerInputWidth], s[kHidden], {Use::kMatrix});
    model.matrix("input.out", s[kHidden], s[kLayerInputWidth], {Use::kMatrix});
    model.norm("input.post_norm", s[kHidden]);
  }
  model.norm("scale", 1);
}

}  // namespace

const Module& modules::layer_embeddings() {
  return made_once([] {
    return Module{
        .name = "per-layer embeddings",
        .when = has_layer_inputs,
        .build = build_layer_embeddings,
        .settings = {{&kLayerInputWidth, "per_layer_embed_dim", "", SettingRow::kOffIfAbsent,
                      always},
                     {&kLayerInputVocab, "per_layer_embed_vocab_size"}},
        .megatron = {{"per_layer_embedding.*", "inputs.embedding", Split::kRows},
                     {"per_layer_model_proj.*", "inputs.projection", Split::kRows},
                     {"per_layer_proj_norm.*", "inputs.norm"}},
        .extra_state = {{"per_layer_model_proj", "inputs.projection"}},
    };
  });
}

const Module& modules::layer_inputs() {
  return made_once([] {
    return Module{
        .name = "per-layer inputs and scale",
        .in_layer = [](const Settings&, int) { return true; },
        .extends = true,
        .build = build_layer_inputs,
        .megatron = {{"per_layer_input_gate.*", "input.gate"},
                     {"per_layer_projection.*", "input.out"},
                     {"post_per_layer_input_norm.*", "input.post_norm"},
                     {"layer_scalar", "scale"}},
    };
  });
}

}  // namespace reloom

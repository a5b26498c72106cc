#include "runtime/architecture.h"

#include <cmath>

#include "models/config.h"
#include "models/family.h"
#include "models/modules/latent_attention.h"
#include "models/modules/moe.h"

namespace reloom {
namespace {

const Settings& computable(const Model& model) {
  const std::array known = {
      &modules::decoder(), &modules::attention(), &modules::latent_attention(),
      &modules::rope(),    &modules::mlp(),       &modules::moe(),
      &modules::mtp()};
  for (const Module* module : model.family("computing logits").modules) {
    if (std::ranges::find(known, module) != known.end()) continue;
    fail("Reloom has no forward pass for the {} of {}", module->name, model.model_type());
  }
  require_known_maths(model.settings(), "Reloom's forward pass");
  return model.settings();
}

}  // namespace

Architecture::Architecture(const Model& model) {
  const Settings& s = computable(model);
  for (int layer = 0; layer < model.layers(); ++layer) {
    layers.push_back({is_moe_layer(s, layer), s.at(kLayerTypes, layer) == kSlidingAttention});
  }
  vocab = s[kVocab];
  hidden = s[kHidden];
  max_positions = s[kMaxPositions];
  norm_eps = s[kNormEps];

  latent = s[kLatent];
  heads = s[kHeads];
  kv_heads = latent ? heads : s[kKvHeads];
  head_dim = latent ? s[kUnrotatedDim] + s[kRotatedDim] : s[kHeadDim];
  value_dim = latent ? s[kValueDim] : head_dim;
  window = s[kWindow];
  rope = rope_of(s);
  rotary_dim = latent ? s[kRotatedDim] : reloom::rotary_dim(head_dim, s[kRotaryShare]);
  interleaved_rotary = s[kInterleavedRotary];
  if (has_mscales(s)) {
    const double root = 1 + 0.1 * rope.mscale_all_dim.value_or(0) * std::log(rope.factor);
    score_gain = root * root;
  }

  clamped = s[kClamped];
  swiglu_limit = s[kSwiGluLimit];
  experts = s[kExperts];
  experts_per_token = s[kExpertsPerToken];
  normalize_top_k = s[kNormalizeTopK];
  sigmoid_router = has_sigmoid_router(s);
  expert_groups = s[kExpertGroups];
  groups_per_token = s[kGroupsPerToken];
  routed_scale = s[kRoutedScale];
}

}  // namespace reloom

#include "runtime/architecture.h"

#include "models/config.h"
#include "models/family.h"
#include "models/modules/activation.h"
#include "models/modules/attention.h"
#include "models/modules/hash_router.h"
#include "models/modules/moe.h"
#include "runtime/steps.h"

namespace reloom {
namespace {

const Settings& computable(const Model& model) {
  for (const Module* module : model.family("computing logits").modules) {
    if (has_forward_pass(*module)) continue;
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
  window = s[kWindow];

  if (s[kClamped]) activation = Activation::kClamped;
  if (s[kActivation] == kTanhGelu) activation = Activation::kGelu;
  if (s[kActivation] == kSquaredRelu) activation = Activation::kSquared;
  if (s.has(kSiluLimit)) activation = Activation::kLimited;
  swiglu_limit = s.find(kSiluLimit).value_or(s[kSwiGluLimit]);
  experts = s[kExperts];
  experts_per_token = s[kExpertsPerToken];
  normalize_top_k = s[kNormalizeTopK];
  sigmoid_router = has_sigmoid_router(s);
  root_softplus = s[kScoring] == kRootSoftplus;
  expert_groups = s[kExpertGroups];
  groups_per_token = s[kGroupsPerToken];
  routed_scale = s[kRoutedScale];
}

}  // namespace reloom

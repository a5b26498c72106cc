#include "models/architecture.h"

#include <algorithm>
#include <cmath>

namespace reloom {

double Rope::magnitude() const {
  if (scaling != Scaling::kYarn) return 1;
  if (attention_factor) return *attention_factor;
  const auto term = [&](double weight) {
    return factor <= 1 ? 1 : 1 + 0.1 * weight * std::log(factor);
  };
  const double numerator = mscale.value_or(0);
  const double denominator = mscale_all_dim.value_or(0);
  return numerator != 0 && denominator != 0 ? term(numerator) / term(denominator) : term(1);
}

double Architecture::score_gain() const {
  if (!latent || rope.scaling != Rope::Scaling::kYarn || rope.factor <= 1) return 1;
  const double root = 1 + 0.1 * rope.mscale_all_dim.value_or(0) * std::log(rope.factor);
  return root * root;
}

bool Architecture::any_layer(bool LayerRole::*trait) const {
  return std::ranges::any_of(layers, trait);
}

bool Architecture::every_layer(bool LayerRole::*trait) const {
  return std::ranges::all_of(layers, trait);
}

}  // namespace reloom

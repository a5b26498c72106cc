#include "runtime/layer_input_stream.h"

#include <cmath>
#include <numbers>

#include "models/modules/layer_inputs.h"
#include "models/modules/mlp.h"

namespace reloom {

void LayerInputStream::embed() {
  Stream::embed();
  const Settings& s = settings();
  if (!has_layer_inputs(s)) return;
  const std::vector<int64_t>& ids = pass().tokens.ids;
  if (const int64_t last = std::ranges::max(ids); last >= s[kLayerInputVocab]) {
    fail("token {} has no per-layer input, since {} is {}", last, kLayerInputVocab.name,
         s[kLayerInputVocab]);
  }
  take_input(hidden());
  project(kNoLayer, "inputs.projection", inputs_);
  part_.resize(inputs_.count(), inputs_.width());
  const size_t embedding = model().index("inputs.embedding");
  const std::vector<float> norm = read(kNoLayer, "inputs.norm");
  const auto root = [](int64_t size) { return std::sqrt(static_cast<float>(size)); };
  team().for_each(ids.size(), [&](int64_t token, size_t member) {
    inputs_.scale(token, 1 / root(hidden().width()));
    float* row = inputs_.row(token);
    for (int64_t first = 0; first < inputs_.width(); first += std::ssize(norm)) {
      rms_norm(row + first, norm, architecture().norm_eps, row + first);
    }
    projector().read_row(embedding, ids[token], part_.row(token), member);
    inputs_.add(token, part_.row(token), root(std::ssize(norm)));
    inputs_.scale(token, 1 / std::numbers::sqrt2_v<float>);
  });
}

void LayerInputStream::run_layer(int layer) {
  for (Step* step : steps_in(layer)) {
    if (step->half() == "mlp" && is_moe_layer(settings(), layer)) {
      add_side_by_side(layer);
    } else {
      add_step(*step, layer, hidden(), state());
    }
  }
  if (has_layer_inputs(settings())) add_layer_input(layer);
  const float scale = read(layer, "scale").front();
  team().for_each(hidden().count(), [&](int64_t token, size_t) { state().scale(token, scale); });
}

void LayerInputStream::add_side_by_side(int layer) {
  const int64_t tokens = hidden().count();
  const int64_t width = hidden().width();
  normalise(layer, "shared.norm", hidden(), in_);
  both_.zeros(tokens, width);
  mlp_.add_shared(layer, in_, both_);
  normalise(layer, "shared.post_norm", both_, both_);

  normalise(layer, "router.norm", hidden(), routed_);
  const float shrink = 1 / std::sqrt(static_cast<float>(width));
  team().for_each(tokens, [&](int64_t token, size_t) { routed_.scale(token, shrink); });
  normalise(layer, "mlp.norm", hidden(), in_);
  part_.zeros(tokens, width);
  mlp_.add_routed(layer, routed_, in_, part_);
  add_normed(layer, "experts.post_norm", part_, both_);
  add_normed(layer, "mlp.post_norm", both_, state());
}

void LayerInputStream::add_layer_input(int layer) {
  take_input(hidden());
  project(layer, "input.gate", in_);
  team().for_each(in_.count(), [&](int64_t token, size_t) {
    const float* own = inputs_.row(token) + layer * in_.width();
    float* gates = in_.row(token);
    for (int64_t i = 0; i < in_.width(); ++i) gates[i] = tanh_gelu(gates[i]) * own[i];
  });
  take_input(in_);
  project(layer, "input.out", part_);
  add_normed(layer, "input.post_norm", part_, state());
}

void LayerInputStream::add_normed(int layer, std::string_view norm, Activations& from,
                                  Activations& sum) const {
  normalise(layer, norm, from, from);
  team().for_each(sum.count(), [&](int64_t token, size_t) { sum.add(token, from.row(token)); });
}

}  // namespace reloom

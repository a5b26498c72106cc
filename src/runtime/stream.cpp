#include "runtime/stream.h"

#include "models/family.h"
#include "models/modules/decoder.h"
#include "runtime/steps.h"

namespace reloom {

Stream::Stream(const PassContext& pass) : Layerwise(pass) {
  for (const Module* module : settings().family->modules) {
    if (auto step = make_step(*module, pass)) steps_.emplace_back(module, std::move(step));
  }
}

void Stream::embed() {
  const std::vector<int64_t>& ids = pass().tokens.ids;
  const auto scale = static_cast<float>(settings()[kEmbeddingScale]);
  hidden_.resize(std::ssize(ids), architecture().hidden);
  const size_t embedding = model().embedding();
  team().for_each(ids.size(), [&](int64_t token, size_t member) {
    projector().read_row(embedding, ids[token], hidden_.row(token), member);
    hidden_.scale(token, scale);
  });
}

void Stream::run_layer(int layer) {
  for (Step* step : steps_in(layer)) add_step(*step, layer, hidden_, hidden_);
}

void Stream::finish(Range tokens, Activations& out) {
  const std::vector<float> weight = read(kNoLayer, "final_norm");
  out.resize(tokens.size, hidden_.width());
  team().for_each(tokens.size, [&](int64_t index, size_t) {
    rms_norm(hidden_.row(tokens.begin + index), weight, architecture().norm_eps, out.row(index));
  });
}

std::vector<Step*> Stream::steps_in(int layer) const {
  std::vector<Step*> steps;
  for (const auto& [module, step] : steps_) {
    if (module->in_layer(settings(), layer)) steps.push_back(step.get());
  }
  return steps;
}

void Stream::add_step(Step& step, int layer, const Activations& in, Activations& sum) {
  normalise(layer, fmt::format("{}.norm", step.half()), in, normed_);
  const std::string after = fmt::format("{}.post_norm", step.half());
  const bool norms_after = model().find(layer, after).has_value();
  const auto share = static_cast<float>(settings()[kResidualScale]);
  if (!norms_after && share == 1) return step.add(layer, normed_, sum);
  output_.zeros(sum.count(), sum.width());
  step.add(layer, normed_, output_);
  if (norms_after) normalise(layer, after, output_, output_);
  team().for_each(sum.count(),
                  [&](int64_t token, size_t) { sum.add(token, output_.row(token), share); });
}

}  // namespace reloom

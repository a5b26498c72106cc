#include "runtime/step.h"

namespace reloom {

std::vector<float> Layerwise::read(int layer, std::string_view name) const {
  const std::optional<size_t> parameter = model().find(layer, name);
  std::vector<float> values = projector().read_vector(parameter);
  if (parameter && model()[*parameter].centred) {
    for (float& value : values) value += 1;
  }
  return values;
}

void Layerwise::normalise(int layer, std::string_view norm, const Activations& in,
                          Activations& out) const {
  const std::vector<float> weight = read(layer, norm);
  if (weight.empty()) fail("internal error: layer {} has no {}", layer, norm);
  if (&out != &in) out.resize(in.count(), in.width());
  team().for_each(in.count(), [&](int64_t token, size_t) {
    rms_norm(in.row(token), weight, architecture().norm_eps, out.row(token));
  });
}

void Layerwise::take_input(const Activations& from, int64_t width) {
  input_.resize(from.count(), width == 0 ? from.width() : width);
  team().for_each(from.count(), [&](int64_t token, size_t) { input_.set(token, from.row(token)); });
}

void Layerwise::project(int layer, std::string_view matrix, Activations& out) {
  const size_t parameter = model().index(layer, matrix);
  out.resize(input_.count(), model()[parameter].size[kRow]);
  const Product product{parameter, &input_, out.row(0)};
  projector().apply({&product, 1});
}

void Layerwise::project_and_convolve(int layer, std::string_view matrix, std::string_view taps,
                                     Activations& out) {
  project(layer, matrix, out);
  convolve(out, pass_.length, read(layer, taps), read(layer, fmt::format("{}.bias", taps)));
}

void Layerwise::add_projection(int layer, std::string_view matrix, const Activations& from,
                               Activations& sum) {
  take_input(from);
  project(layer, matrix, product_);
  team().for_each(sum.count(), [&](int64_t token, size_t) { sum.add(token, product_.row(token)); });
}

}  // namespace reloom

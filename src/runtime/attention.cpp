#include "runtime/attention.h"

#include <cmath>

#include "models/modules/attention.h"

namespace reloom {

Attention::Attention(const PassContext& pass)
    : Step(pass, "attention"),
      rotary_(rope_of(settings()), {0, rotary_dim(settings()[kHeadDim], settings()[kRotaryShare])},
              false, pass.length),
      attending_(team(), pass.length) {}

void Attention::add(int layer, const Activations& normed, Activations& sum) {
  const Settings& s = settings();
  take_input(normed);
  std::vector<Product> products;
  for (const auto& [name, out] : {std::pair{"attention.q", &queries_},
                                  {"attention.k", &keys_},
                                  {"attention.v", &values_},
                                  {"attention.gate", &gates_}}) {
    const std::optional<size_t> matrix = model().find(layer, name);
    if (!matrix) continue;
    out->resize(normed.count(), model()[*matrix].size[kRow]);
    products.push_back({*matrix, &input(), out->row(0)});
  }
  projector().apply(products);
  encode_positions(layer, "attention.q_norm", queries_);
  encode_positions(layer, "attention.k_norm", keys_);

  const std::vector<float> sinks = read(layer, "attention.sinks");
  const int64_t size = s[kHeadDim];
  const double scale = s.find(kScoreScale).value_or(1 / std::sqrt(static_cast<double>(size)));
  const int64_t window = architecture().layers[layer].sliding ? s[kWindow] : pass().length;
  Activations& gathered = attending_.gather({queries_, keys_, values_, size, scale, window, sinks});
  if (model().find(layer, "attention.gate")) {
    team().for_each(gathered.count(), [&](int64_t token, size_t) {
      float* row = gathered.row(token);
      for (int64_t i = 0; i < gathered.width(); ++i) row[i] *= sigmoid(gates_.row(token)[i]);
    });
  }
  add_projection(layer, "attention.out", gathered, sum);
}

void Attention::encode_positions(int layer, std::string_view norm, Activations& heads) {
  const std::vector<float> weight = read(layer, norm);
  const int64_t size = settings()[kHeadDim];
  team().for_each(heads.count(), [&](int64_t token, size_t) {
    float* row = heads.row(token);
    // It is as long as a head, or as all of them.
    for (int64_t first = 0; !weight.empty() && first < heads.width(); first += std::ssize(weight)) {
      rms_norm(row + first, weight, architecture().norm_eps, row + first);
    }
    for (int64_t first = 0; first < heads.width(); first += size) {
      rotary_.rotate(row + first, token % pass().length);
    }
  });
}

}  // namespace reloom

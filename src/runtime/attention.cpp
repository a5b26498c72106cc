#include "runtime/attention.h"

#include <algorithm>
#include <cmath>

#include "models/modules/attention.h"

namespace reloom {

Attention::Attention(const PassContext& pass)
    : Step(pass, "attention"), attending_(team(), pass.length) {}

void Attention::add(int layer, const Activations& normed, Activations& sum) {
  const Settings& s = settings();
  const bool sliding = slides(s, layer);
  OfType& own = types_[sliding ? 1 : 0];
  if (!own.rotary) {
    own.rotary.emplace(rope_in(s, layer), Range{0, rotary_dim_in(s, layer)}, false, pass().length);
  }
  take_input(normed);
  project_heads(layer, own);
  encode_positions(layer, "attention.q_norm", *own.rotary, queries_);
  if (!shares_keys(s, layer)) {
    finish_values(layer, own);
    encode_positions(layer, "attention.k_norm", *own.rotary, own.keys);
  }

  const std::vector<float> sinks = read(layer, "attention.sinks");
  const int64_t size = head_dim_in(s, layer);
  const double scale = s.find(kScoreScale).value_or(1 / std::sqrt(static_cast<double>(size)));
  const int64_t window = sliding ? s[kWindow] + (s[kWindowBesideSelf] ? 1 : 0) : pass().length;
  Activations& gathered =
      attending_.gather({queries_, own.keys, own.values, size, scale, window, sinks});
  if (model().find(layer, "attention.gate")) {
    team().for_each(gathered.count(), [&](int64_t token, size_t) {
      float* row = gathered.row(token);
      for (int64_t i = 0; i < gathered.width(); ++i) row[i] *= sigmoid(gates_.row(token)[i]);
    });
  }
  add_projection(layer, "attention.out", gathered, sum);
}

void Attention::project_heads(int layer, OfType& own) {
  std::vector<Product> products;
  for (const auto& [name, out] : {std::pair{"attention.q", &queries_},
                                  {"attention.k", &own.keys},
                                  {"attention.v", &own.values},
                                  {"attention.gate", &gates_}}) {
    const std::optional<size_t> matrix = model().find(layer, name);
    if (!matrix) continue;
    out->resize(input().count(), model()[*matrix].size[kRow]);
    products.push_back({*matrix, &input(), out->row(0)});
  }
  projector().apply(products);
}

void Attention::finish_values(int layer, OfType& own) {
  Activations& values = own.values;
  if (!model().find(layer, "attention.v")) {
    values.resize(own.keys.count(), own.keys.width());
    std::ranges::copy(own.keys.all(), values.row(0));
  }
  const auto scale = static_cast<float>(settings()[kValueScale]);
  const bool norms = settings()[kValueNorm];
  if (scale == 1 && !norms) return;
  const std::vector<float> ones(values.width() / kv_heads_in(settings(), layer), 1);
  team().for_each(values.count(), [&](int64_t token, size_t) {
    float* row = values.row(token);
    for (int64_t first = 0; norms && first < values.width(); first += std::ssize(ones)) {
      rms_norm(row + first, ones, architecture().norm_eps, row + first);
    }
    values.scale(token, scale);
  });
}

void Attention::encode_positions(int layer, std::string_view norm, const Rotary& rotary,
                                 Activations& heads) {
  const std::vector<float> weight = read(layer, norm);
  const int64_t size = head_dim_in(settings(), layer);
  team().for_each(heads.count(), [&](int64_t token, size_t) {
    float* row = heads.row(token);
    // It is as long as a head, or as all of them.
    for (int64_t first = 0; !weight.empty() && first < heads.width(); first += std::ssize(weight)) {
      rms_norm(row + first, weight, architecture().norm_eps, row + first);
    }
    for (int64_t first = 0; first < heads.width(); first += size) {
      rotary.rotate(row + first, token % pass().length);
    }
  });
}

}  // namespace reloom

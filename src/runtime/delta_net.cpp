#include "runtime/delta_net.h"

#include <algorithm>
#include <cmath>

#include "models/modules/delta_net.h"

namespace reloom {
namespace {

// Gives each head of a row the length `length`, with an epsilon that no config changes.
void scale_heads_to(double length, std::span<float> row, int64_t size) {
  for (; !row.empty(); row = row.subspan(size)) {
    double squares = 0;
    for (const float value : row.first(size)) squares += double{value} * value;
    const auto scale = static_cast<float>(length / std::sqrt(squares + 1e-6));
    for (float& value : row.first(size)) value *= scale;
  }
}

}  // namespace

DeltaNet::DeltaNet(const PassContext& pass)
    : Step(pass, "attention"),
      key_heads_(settings()[kDeltaKeyHeads]),
      key_dim_(settings()[kDeltaKeyDim]),
      value_heads_(settings()[kDeltaValueHeads]),
      value_dim_(settings()[kDeltaValueDim]),
      states_(team().size()) {}

void DeltaNet::add(int layer, const Activations& normed, Activations& sum) {
  const int64_t tokens = normed.count();
  take_input(normed);
  project_and_convolve(layer, "delta.q", "delta.conv_q", queries_);
  project_and_convolve(layer, "delta.k", "delta.conv_k", keys_);
  project_and_convolve(layer, "delta.v", "delta.conv_v", values_);
  project(layer, "delta.z", gates_);
  project(layer, "delta.beta", strengths_);
  project(layer, "delta.alpha", decays_);
  team().for_each(tokens, [&](int64_t token, size_t) {
    const auto width = static_cast<size_t>(keys_.width());
    const double shrunk = 1 / std::sqrt(static_cast<double>(key_dim_));
    scale_heads_to(shrunk, {queries_.row(token), width}, key_dim_);
    scale_heads_to(1, {keys_.row(token), width}, key_dim_);
  });

  const std::vector<float> log_rates = read(layer, "delta.a_log");
  const std::vector<float> biases = read(layer, "delta.dt_bias");
  team().for_each(tokens / pass().length * value_heads_, [&](int64_t index, size_t member) {
    const int64_t head = index % value_heads_;
    recur(index / value_heads_, head, std::exp(log_rates[head]), biases[head], states_[member]);
  });

  const std::vector<float> norm = read(layer, "delta.out_norm");
  team().for_each(tokens, [&](int64_t token, size_t) {
    float* row = values_.row(token);
    for (int64_t first = 0; first < values_.width(); first += value_dim_) {
      rms_norm(row + first, norm, architecture().norm_eps, row + first);
    }
    for (int64_t i = 0; i < values_.width(); ++i) row[i] *= silu(gates_.row(token)[i]);
  });
  add_projection(layer, "delta.out", values_, sum);
}

void DeltaNet::recur(int64_t sequence, int64_t head, float rate, float bias, Activations& state) {
  // A row for each value of a key, and a last one for the correction.
  state.zeros(key_dim_ + 1, value_dim_);
  const FloatLines matrix{state.row(0), value_dim_, key_dim_, value_dim_};
  float* correction = state.row(key_dim_);
  const int64_t shared = head / (value_heads_ / key_heads_) * key_dim_;
  for (int64_t position = 0; position < pass().length; ++position) {
    const int64_t token = sequence * pass().length + position;
    const float* key = keys_.row(token) + shared;
    float* value = values_.row(token) + head * value_dim_;
    const float kept = std::exp(-rate * softplus(decays_.row(token)[head] + bias));
    const float strength = sigmoid(strengths_.row(token)[head]);

    blend(matrix, key, correction);
    for (int64_t i = 0; i < value_dim_; ++i) {
      correction[i] = strength * (value[i] - kept * correction[i]);
    }
    for (int64_t row = 0; row < key_dim_; ++row) {
      state.scale(row, kept);
      state.add(row, correction, key[row]);
    }
    blend(matrix, queries_.row(token) + shared, value);
  }
}

}  // namespace reloom

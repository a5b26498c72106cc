#include "runtime/hyper_stream.h"

#include <algorithm>
#include <limits>
#include <span>
#include <vector>

#include "models/modules/hyper_connections.h"
#include "runtime/attending.h"

namespace reloom {
namespace {

// Scales each line of a square towards a sum of 1. Its values are `step` apart, and lines `stride`.
void balance(float* square, int64_t size, int64_t stride, int64_t step, float epsilon) {
  for (int64_t line = 0; line < size; ++line) {
    float* values = square + line * stride;
    float sum = 0;
    for (int64_t i = 0; i < size; ++i) sum += values[i * step];
    for (int64_t i = 0; i < size; ++i) values[i * step] /= sum + epsilon;
  }
}

}  // namespace

HyperStream::HyperStream(const PassContext& pass)
    : Stream(pass),
      streams_(settings()[kStreams]),
      epsilon_(static_cast<float>(settings()[kStreamEps])),
      rounds_(settings()[kSinkhornRounds]) {}

void HyperStream::embed() {
  const std::vector<int64_t>& ids = pass().tokens.ids;
  const int64_t width = architecture().hidden;
  state().resize(std::ssize(ids), streams_ * width);
  const size_t embedding = model().embedding();
  team().for_each(ids.size(), [&](int64_t token, size_t member) {
    float* row = state().row(token);
    projector().read_row(embedding, ids[token], row, member);
    for (int64_t stream = 1; stream < streams_; ++stream) {
      std::copy_n(row, width, row + stream * width);
    }
  });
}

void HyperStream::run_layer(int layer) {
  const Range tokens{0, hidden().count()};
  for (Step* step : steps_in(layer)) {
    weigh(layer, fmt::format("{}.mix", step->half()), tokens,
          {"read_scale", "write_scale", "pair_scale"});
    read_streams(tokens, read_);
    added_.zeros(tokens.size, read_.width());
    add_step(*step, layer, read_, added_);
    team().for_each(tokens.size, [&](int64_t token, size_t) { write_streams(token); });
  }
}

void HyperStream::finish(Range tokens, Activations& out) {
  weigh(kNoLayer, "last_mix", tokens, {"read_scale"});
  read_streams(tokens, out);
  normalise(kNoLayer, "final_norm", out, out);
}

void HyperStream::weigh(int layer, const std::string& mix, Range tokens,
                        std::initializer_list<std::string_view> scales) {
  const std::vector<float> ones(static_cast<size_t>(hidden().width()), 1);
  flat_.resize(tokens.size, hidden().width());
  team().for_each(tokens.size, [&](int64_t index, size_t) {
    rms_norm(hidden().row(tokens.begin + index), ones, architecture().norm_eps, flat_.row(index));
  });
  take_input(flat_);
  project(layer, mix, weights_);
  const std::vector<float> base = read(layer, mix + ".base");
  std::vector<float> factors;
  factors.reserve(scales.size());
  for (const std::string_view scale : scales) {
    factors.push_back(read(layer, fmt::format("{}.{}", mix, scale)).front());
  }
  for (int64_t index = 0; index < tokens.size; ++index) {
    float* weights = weights_.row(index);
    for (int64_t row = 0; row < weights_.width(); ++row) {
      weights[row] = weights[row] * factors[std::min<int64_t>(row / streams_, 2)] + base[row];
    }
  }
}

void HyperStream::read_streams(Range tokens, Activations& out) {
  const int64_t width = architecture().hidden;
  out.zeros(tokens.size, width);
  team().for_each(tokens.size, [&](int64_t index, size_t) {
    for (int64_t stream = 0; stream < streams_; ++stream) {
      out.add(index, hidden().row(tokens.begin + index) + stream * width,
              sigmoid(weights_.row(index)[stream]) + epsilon_);
    }
  });
}

void HyperStream::write_streams(int64_t token) {
  const float* writes = weights_.row(token) + streams_;
  float* pairs = weights_.row(token) + 2 * streams_;  // [from, to].
  for (int64_t from = 0; from < streams_; ++from) {
    const std::span row(pairs + from * streams_, static_cast<size_t>(streams_));
    softmax(row, 1, -std::numeric_limits<float>::infinity());
    for (float& share : row) share += epsilon_;
  }
  for (int64_t round = 0; round < rounds_; ++round) {
    if (round > 0) balance(pairs, streams_, streams_, 1, epsilon_);
    balance(pairs, streams_, 1, streams_, epsilon_);
  }

  const int64_t width = added_.width();
  const float* before = flat_.row(token);
  std::copy_n(hidden().row(token), hidden().width(), flat_.row(token));
  for (int64_t to = 0; to < streams_; ++to) {
    float* stream = state().row(token) + to * width;
    const float written = 2 * sigmoid(writes[to]);
    for (int64_t i = 0; i < width; ++i) stream[i] = written * added_.row(token)[i];
    for (int64_t from = 0; from < streams_; ++from) {
      const float share = pairs[from * streams_ + to];
      for (int64_t i = 0; i < width; ++i) stream[i] += share * before[from * width + i];
    }
  }
}

}  // namespace reloom

#include "runtime/attention.h"

#include <cmath>
#include <limits>

namespace reloom {
namespace {

constexpr float kNoSink = -std::numeric_limits<float>::infinity();

// The sink takes its share and gives no value.
void softmax(std::span<float> scores, float scale, float sink) {
  float largest = sink;
  for (float& score : scores) {
    score *= scale;
    largest = std::max(largest, score);
  }
  for (float& score : scores) score = std::exp(score - largest);
  double sum = std::exp(sink - largest);
  for (const float score : scores) sum += score;
  const auto share = static_cast<float>(1 / sum);
  for (float& score : scores) score *= share;
}

}  // namespace

Attention::Attention(Projector& projector, int64_t length)
    : projector_(projector),
      architecture_(projector.model().architecture()),
      length_(length),
      rotary_(architecture_.rope, architecture_.head_dim, length),
      scratch_(projector.team().size()) {}

void Attention::add(int layer, const Activations& normed, Activations& hidden) {
  const Architecture& a = architecture_;
  Team& team = projector_.team();
  const int64_t tokens = normed.count();
  const auto take_input = [&](const Activations& from) {
    in_.resize(tokens, from.width());
    team.for_each(tokens, [&](int64_t token, size_t) { in_.set(token, from.row(token)); });
  };

  take_input(normed);
  queries_.resize(tokens, a.heads * a.head_dim);
  keys_.resize(tokens, a.kv_heads * a.head_dim);
  values_.resize(tokens, a.kv_heads * a.head_dim);
  projector_.apply({{{{Kind::kQuery, layer}, &in_, queries_.row(0)},
                     {{Kind::kKey, layer}, &in_, keys_.row(0)},
                     {{Kind::kValue, layer}, &in_, values_.row(0)}}});
  encode_positions(layer);

  const std::vector<float> sinks = projector_.read_vector({Kind::kSinks, layer});
  const int64_t window = a.layers[layer].sliding ? a.window : length_;
  team.for_each(tokens * a.kv_heads, [&](int64_t index, size_t member) {
    attend(index % tokens, index / tokens, window, sinks, scratch_[member]);
  });

  take_input(queries_);
  out_.resize(tokens, a.hidden);
  const Product output{{Kind::kOutput, layer}, &in_, out_.row(0)};
  projector_.apply({&output, 1});
  team.for_each(tokens, [&](int64_t token, size_t) { hidden.add(token, out_.row(token)); });
}

void Attention::encode_positions(int layer) {
  const auto encode = [&](Activations& heads, Kind norm_kind) {
    const std::vector<float> norm = projector_.read_vector({norm_kind, layer});
    projector_.team().for_each(heads.count(), [&](int64_t token, size_t) {
      for (int64_t first = 0; first < heads.width(); first += architecture_.head_dim) {
        float* head = heads.row(token) + first;
        if (!norm.empty()) rms_norm(head, norm, architecture_.norm_eps, head);
        rotary_.rotate(head, token % length_);
      }
    });
  };
  encode(queries_, Kind::kQueryNorm);
  encode(keys_, Kind::kKeyNorm);
}

void Attention::attend(int64_t token, int64_t key_head, int64_t window,
                       std::span<const float> sinks, Scratch& scratch) {
  const int64_t size = architecture_.head_dim;
  const int64_t group = architecture_.heads / architecture_.kv_heads;
  const int64_t seen = std::min(token % length_ + 1, window);
  const int64_t first = token + 1 - seen;
  float* heads = queries_.row(token) + key_head * group * size;

  scratch.queries.resize(group, size);
  for (int64_t head = 0; head < group; ++head) scratch.queries.set(head, heads + head * size);
  scratch.scores.resize(group, length_);
  const Lines<const std::byte> keys{
      {reinterpret_cast<const std::byte*>(keys_.row(first) + key_head * size)},
      keys_.width() * size_of(DType::kF32)};
  multiply({Encoding::kF32, keys, {}, seen, size}, scratch.queries, scratch.scores.row(0), length_);

  const auto scale = static_cast<float>(1 / std::sqrt(static_cast<double>(size)));
  const FloatLines values{values_.row(first) + key_head * size, values_.width(), seen, size};
  for (int64_t head = 0; head < group; ++head) {
    float* scores = scratch.scores.row(head);
    softmax({scores, static_cast<size_t>(seen)}, scale,
            sinks.empty() ? kNoSink : sinks[key_head * group + head]);
    blend(values, scores, heads + head * size);
  }
}

}  // namespace reloom

#include "runtime/attending.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace reloom {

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

Activations& Attending::gather(const Heads& heads) {
  const int64_t tokens = heads.queries.count();
  const int64_t key_heads = heads.keys.width() / heads.size;
  gathered_.resize(tokens, heads.queries.width() / heads.keys.width() * heads.values.width());
  team_.for_each(tokens * key_heads, [&](int64_t index, size_t member) {
    attend(heads, index % tokens, index / tokens, scratch_[member]);
  });
  return gathered_;
}

void Attending::attend(const Heads& heads, int64_t token, int64_t key_head, Scratch& scratch) {
  constexpr float kNoSink = -std::numeric_limits<float>::infinity();
  const int64_t size = heads.size;
  const int64_t group = heads.queries.width() / heads.keys.width();
  const int64_t seen = std::min(token % length_ + 1, heads.window);
  const int64_t first = token + 1 - seen;
  const float* queries = heads.queries.row(token) + key_head * group * size;

  scratch.queries.resize(group, size);
  for (int64_t head = 0; head < group; ++head) scratch.queries.set(head, queries + head * size);
  scratch.scores.resize(group, length_);
  const Lines<const std::byte> keys{
      {reinterpret_cast<const std::byte*>(heads.keys.row(first) + key_head * size)},
      heads.keys.width() * size_of(DType::kF32)};
  multiply({Encoding::kF32, keys, {}, seen, size}, scratch.queries, scratch.scores.row(0), length_);

  const int64_t width = heads.values.width() / (heads.keys.width() / size);
  const FloatLines values{heads.values.row(first) + key_head * width, heads.values.width(), seen,
                          width};
  for (int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
    const std::span scores(scratch.scores.row(head % group), static_cast<size_t>(seen));
    if (heads.mask) heads.mask(token, first, scores);
    softmax(scores, static_cast<float>(heads.scale),
            heads.sinks.empty() ? kNoSink : heads.sinks[head]);
    blend(values, scores.data(), gathered_.row(token) + head * width);
  }
}

}  // namespace reloom

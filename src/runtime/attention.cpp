#include "runtime/attention.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "models/modules/latent_attention.h"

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

Attention::Attention(Projector& projector, const Architecture& architecture, int64_t length)
    : projector_(projector),
      architecture_(architecture),
      length_(length),
      rotary_(architecture_, length),
      scratch_(projector.team().size()) {}

void Attention::add(int layer, const Activations& normed, Activations& hidden) {
  const Architecture& a = architecture_;
  Team& team = projector_.team();
  const int64_t tokens = normed.count();
  take_input(normed);
  queries_.resize(tokens, a.heads * a.head_dim);
  keys_.resize(tokens, a.kv_heads * a.head_dim);
  values_.resize(tokens, a.kv_heads * a.value_dim);
  if (a.latent) {
    project_latent_heads(layer);
  } else {
    project_heads(layer);
  }
  encode_positions(layer);

  const std::vector<float> sinks =
      projector_.read_vector(projector_.model().find(layer, "attention.sinks"));
  const int64_t window = a.layers[layer].sliding ? a.window : length_;
  gathered_.resize(tokens, a.heads * a.value_dim);
  team.for_each(tokens * a.kv_heads, [&](int64_t index, size_t member) {
    attend(index % tokens, index / tokens, window, sinks, scratch_[member]);
  });

  take_input(gathered_);
  project(layer, "attention.out", out_);
  team.for_each(tokens, [&](int64_t token, size_t) { hidden.add(token, out_.row(token)); });
}

void Attention::take_input(const Activations& from) {
  in_.resize(from.count(), from.width());
  projector_.team().for_each(from.count(),
                             [&](int64_t token, size_t) { in_.set(token, from.row(token)); });
}

void Attention::project(int layer, std::string_view matrix, Activations& out) {
  const size_t parameter = projector_.model().index(layer, matrix);
  out.resize(in_.count(), projector_.model()[parameter].size[kRow]);
  const Product product{parameter, &in_, out.row(0)};
  projector_.apply({&product, 1});
}

void Attention::take_latent(int layer, std::string_view norm, Activations& from) {
  const std::vector<float> weight = projector_.read_vector(projector_.model().index(layer, norm));
  in_.resize(from.count(), std::ssize(weight));
  projector_.team().for_each(from.count(), [&](int64_t token, size_t) {
    rms_norm(from.row(token), weight, kLatentNormEps, from.row(token));
    in_.set(token, from.row(token));
  });
}

void Attention::project_heads(int layer) {
  const Model& model = projector_.model();
  projector_.apply({{{model.index(layer, "attention.q"), &in_, queries_.row(0)},
                     {model.index(layer, "attention.k"), &in_, keys_.row(0)},
                     {model.index(layer, "attention.v"), &in_, values_.row(0)}}});
}

void Attention::project_latent_heads(int layer) {
  const Architecture& a = architecture_;
  project(layer, "attention.kv_down", latent_);
  if (projector_.model().find(layer, "attention.q_down")) {
    project(layer, "attention.q_down", query_latent_);
    take_latent(layer, "attention.q_down_norm", query_latent_);
    project(layer, "attention.q_up", queries_);
  } else {
    project(layer, "attention.q", queries_);
  }
  take_latent(layer, "attention.kv_down_norm", latent_);
  project(layer, "attention.kv_up", out_);
  projector_.team().for_each(out_.count(), [&](int64_t token, size_t) {
    const float* shared = latent_.row(token) + latent_.width() - a.rotary_dim;
    const float* own = out_.row(token);
    float* key = keys_.row(token);
    float* value = values_.row(token);
    for (int64_t head = 0; head < a.heads; ++head) {
      key = std::copy_n(own, a.unrotated_dim(), key);
      key = std::copy_n(shared, a.rotary_dim, key);
      value = std::copy_n(own + a.unrotated_dim(), a.value_dim, value);
      own += a.unrotated_dim() + a.value_dim;
    }
  });
}

void Attention::encode_positions(int layer) {
  const auto encode = [&](Activations& heads, std::string_view name) {
    const std::vector<float> norm = projector_.read_vector(projector_.model().find(layer, name));
    projector_.team().for_each(heads.count(), [&](int64_t token, size_t) {
      float* row = heads.row(token);
      // It is as long as a head, or as all of them.
      for (int64_t first = 0; !norm.empty() && first < heads.width(); first += std::ssize(norm)) {
        rms_norm(row + first, norm, architecture_.norm_eps, row + first);
      }
      for (int64_t first = 0; first < heads.width(); first += architecture_.head_dim) {
        rotary_.rotate(row + first, token % length_);
      }
    });
  };
  encode(queries_, "attention.q_norm");
  encode(keys_, "attention.k_norm");
}

void Attention::attend(int64_t token, int64_t key_head, int64_t window,
                       std::span<const float> sinks, Scratch& scratch) {
  const int64_t size = architecture_.head_dim;
  const int64_t group = architecture_.heads / architecture_.kv_heads;
  const int64_t seen = std::min(token % length_ + 1, window);
  const int64_t first = token + 1 - seen;
  const float* heads = queries_.row(token) + key_head * group * size;

  scratch.queries.resize(group, size);
  for (int64_t head = 0; head < group; ++head) scratch.queries.set(head, heads + head * size);
  scratch.scores.resize(group, length_);
  const Lines<const std::byte> keys{
      {reinterpret_cast<const std::byte*>(keys_.row(first) + key_head * size)},
      keys_.width() * size_of(DType::kF32)};
  multiply({Encoding::kF32, keys, {}, seen, size}, scratch.queries, scratch.scores.row(0), length_);

  const auto scale =
      static_cast<float>(architecture_.score_gain / std::sqrt(static_cast<double>(size)));
  const int64_t width = architecture_.value_dim;
  const FloatLines values{values_.row(first) + key_head * width, values_.width(), seen, width};
  for (int64_t head = 0; head < group; ++head) {
    float* scores = scratch.scores.row(head);
    softmax({scores, static_cast<size_t>(seen)}, scale,
            sinks.empty() ? kNoSink : sinks[key_head * group + head]);
    blend(values, scores, gathered_.row(token) + (key_head * group + head) * width);
  }
}

}  // namespace reloom

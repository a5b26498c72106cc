#include "runtime/latent_attention.h"

#include <algorithm>
#include <cmath>

#include "models/modules/indexer.h"

namespace reloom {
namespace {

// What YaRN multiplies the scores by, besides Rope::magnitude.
double score_gain(const Settings& s) {
  if (!has_mscales(s)) return 1;
  const Rope rope = rope_of(s);
  const double root = 1 + 0.1 * rope.mscale_all_dim.value_or(0) * std::log(rope.factor);
  return root * root;
}

}  // namespace

LatentAttention::LatentAttention(const PassContext& pass)
    : Step(pass, "attention"),
      unrotated_(settings()[kUnrotatedDim]),
      rotated_(settings()[kRotatedDim]),
      rotary_(rope_of(settings()), {unrotated_, rotated_}, settings()[kInterleavedRotary],
              pass.length),
      attending_(team(), pass.length) {
  if (settings().has(kIndexTopK) && pass.length > settings()[kIndexTopK]) indexer_.emplace(pass);
}

void LatentAttention::add(int layer, const Activations& normed, Activations& sum) {
  take_input(normed);
  project(layer, "attention.kv_down", latent_);
  project_queries(layer);
  project_keys_and_values(layer);
  const int64_t size = unrotated_ + rotated_;
  team().for_each(normed.count(), [&](int64_t token, size_t) {
    for (int64_t first = 0; first < queries_.width(); first += size) {
      rotary_.rotate(queries_.row(token) + first, token % pass().length);
      rotary_.rotate(keys_.row(token) + first, token % pass().length);
    }
  });
  const double scale = score_gain(settings()) / std::sqrt(static_cast<double>(size));
  Heads heads{queries_, keys_, values_, size, scale, pass().length};
  if (indexer_) {
    indexer_->choose_tokens(layer, normed, query_latent_);
    heads.mask = [&](int64_t token, int64_t, std::span<float> scores) {
      indexer_->mask(token, scores);
    };
  }
  add_projection(layer, "attention.out", attending_.gather(heads), sum);
}

void LatentAttention::take_latent(int layer, std::string_view norm, Activations& from) {
  const std::vector<float> weight = read(layer, norm);
  team().for_each(from.count(), [&](int64_t token, size_t) {
    rms_norm(from.row(token), weight, kLatentNormEps, from.row(token));
  });
  take_input(from, std::ssize(weight));
}

void LatentAttention::project_queries(int layer) {
  if (settings()[kQueryRank] == 0) return project(layer, "attention.q", queries_);
  project(layer, "attention.q_down", query_latent_);
  take_latent(layer, "attention.q_down_norm", query_latent_);
  project(layer, "attention.q_up", queries_);
}

void LatentAttention::project_keys_and_values(int layer) {
  const int64_t heads = settings()[kHeads];
  const int64_t value_size = settings()[kValueDim];
  take_latent(layer, "attention.kv_down_norm", latent_);
  project(layer, "attention.kv_up", expanded_);
  keys_.resize(latent_.count(), heads * (unrotated_ + rotated_));
  values_.resize(latent_.count(), heads * value_size);
  team().for_each(latent_.count(), [&](int64_t token, size_t) {
    const float* shared = latent_.row(token) + latent_.width() - rotated_;
    const float* own = expanded_.row(token);
    float* key = keys_.row(token);
    float* value = values_.row(token);
    for (int64_t head = 0; head < heads; ++head) {
      key = std::copy_n(own, unrotated_, key);
      key = std::copy_n(shared, rotated_, key);
      value = std::copy_n(own + unrotated_, value_size, value);
      own += unrotated_ + value_size;
    }
  });
}

}  // namespace reloom

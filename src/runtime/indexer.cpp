#include "runtime/indexer.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "models/modules/indexer.h"

namespace reloom {
namespace {

constexpr float kUnseen = -std::numeric_limits<float>::infinity();

using Candidate = std::pair<float, int64_t>;  // A score, and its key.

// ReLU makes scores tie at zero. These are the algorithms of torch.topk on a CPU, so that the same
// keys win there.
void put_best_first(std::vector<Candidate>& candidates, int64_t count) {
  const auto better = [](const Candidate& a, const Candidate& b) {
    return (std::isnan(a.first) && !std::isnan(b.first)) || a.first > b.first;
  };
  const auto first = candidates.begin();
  if (count * 64 <= std::ssize(candidates)) {
    std::partial_sort(first, first + count, candidates.end(), better);
  } else {
    std::nth_element(first, first + count - 1, candidates.end(), better);
  }
}

void layer_norm(std::span<float> values, std::span<const float> weight,
                std::span<const float> bias) {
  const double mean =
      std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
  for (float& value : values) value -= static_cast<float>(mean);
  rms_norm(values.data(), weight, kIndexNormEps, values.data());
  for (size_t i = 0; i < values.size(); ++i) values[i] += bias[i];
}

}  // namespace

void multiply_rows(const Activations& rows, int64_t first, int64_t count, const Operand& in,
                   float* out, int64_t out_stride) {
  const Lines<const std::byte> lines{{reinterpret_cast<const std::byte*>(rows.row(first))},
                                     rows.width() * size_of(DType::kF32)};
  multiply({Encoding::kF32, lines, {}, count, rows.width()}, in, out, out_stride);
}

bool Indexer::has_choice(int64_t rate) const {
  return pass().length / rate > settings()[kIndexTopK];
}

void Indexer::choose(int layer, const Activations& normed, const Activations& query_latent,
                     const Activations& keys, int64_t rate, const Rotary& rotary) {
  take_input(query_latent);
  project(layer, "indexer.q", queries_);
  take_input(normed);
  project(layer, "indexer.weights", weights_);

  const int64_t length = pass().length;
  const int64_t heads = weights_.width();
  const int64_t most = settings()[kIndexTopK];
  std::vector<Operand> queries(team().size());
  std::vector<Activations> products(team().size());
  chosen_.resize(static_cast<size_t>(normed.count()));
  team().for_each(normed.count(), [&](int64_t token, size_t member) {
    const int64_t seen = (token % length + 1) / rate;
    chosen_[token].assign(static_cast<size_t>(seen), seen <= most);
    if (seen <= most) return;
    queries[member].resize(heads, keys.width());
    for (int64_t head = 0; head < heads; ++head) {
      float* query = queries_.row(token) + head * keys.width();
      rotary.rotate(query, token % length);
      queries[member].set(head, query);
    }
    products[member].resize(heads, seen);
    multiply_rows(keys, token / length * (length / rate), seen, queries[member],
                  products[member].row(0), seen);
    // The factors that all scores share change no choice.
    std::vector<Candidate> candidates(static_cast<size_t>(ceil_div(length, rate)));
    for (int64_t key = 0; key < std::ssize(candidates); ++key) {
      candidates[key] = {key < seen ? 0 : kUnseen, key};
    }
    for (int64_t head = 0; head < heads; ++head) {
      const float weight = weights_.row(token)[head];
      for (int64_t key = 0; key < seen; ++key) {
        candidates[key].first += weight * std::max(products[member].row(head)[key], 0.0F);
      }
    }
    put_best_first(candidates, most);
    for (const auto& [score, key] : std::span(candidates).first(static_cast<size_t>(most))) {
      if (key < seen) chosen_[token][key] = true;
    }
  });
}

void Indexer::mask(int64_t token, std::span<float> scores) const {
  for (size_t key = 0; key < scores.size(); ++key) {
    if (!chosen_[token][key]) scores[key] = kUnseen;
  }
}

TokenIndexer::TokenIndexer(const PassContext& pass)
    : Indexer(pass),
      rotary_(rope_of(settings()), {0, settings()[kRotatedDim]}, settings()[kInterleavedIndex],
              pass.length) {}

void TokenIndexer::choose_tokens(int layer, const Activations& normed,
                                 const Activations& query_latent) {
  if (!model().find(layer, "indexer.k")) return;
  take_input(normed);
  project(layer, "indexer.k", keys_);
  const std::vector<float> weight = read(layer, "indexer.k_norm");
  const std::vector<float> bias = read(layer, "indexer.k_norm.bias");
  team().for_each(keys_.count(), [&](int64_t token, size_t) {
    layer_norm({keys_.row(token), weight.size()}, weight, bias);
    rotary_.rotate(keys_.row(token), token % pass().length);
  });
  choose(layer, normed, query_latent, keys_, 1, rotary_);
}

}  // namespace reloom

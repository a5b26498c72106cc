#include "runtime/compressed_attention.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "models/modules/compressed_attention.h"
#include "runtime/attending.h"

namespace reloom {
namespace {

// For the last values of a head of this size.
Rotary rotary_at_end(const Settings& s, bool compressed, int64_t head, int64_t positions) {
  Rope rope = compressed ? rope_of(s) : Rope();
  rope.theta = compressed ? s[kCompressedTheta] : s[kTheta];
  return {rope, {head - s[kRotatedDim], s[kRotatedDim]}, true, positions};
}

}  // namespace

CompressedAttention::CompressedAttention(const PassContext& pass)
    : Step(pass, "attention"),
      size_(settings()[kValueDim]),
      window_(settings()[kLocalWindow]),
      plain_rotary_(rotary_at_end(settings(), false, size_, pass.length)),
      compressed_rotary_(rotary_at_end(settings(), true, size_, pass.length)),
      index_rotary_(rotary_at_end(settings(), true, settings()[kIndexDim], pass.length)),
      indexer_(pass),
      scratch_(team().size()) {}

void CompressedAttention::add(int layer, const Activations& normed, Activations& sum) {
  const int64_t rate = compression_rate(settings(), layer);
  const bool has_entries = rate != 0 && rate <= pass().length;
  const std::vector<float> sinks = read(layer, "attention.sinks");
  const Sight sight{
      rate == 0 ? plain_rotary_ : compressed_rotary_, sinks, has_entries ? rate : 0,
      settings().at(kCompression, layer) == kSparseGroups && indexer_.has_choice(rate)};
  take_input(normed);
  if (has_entries) compress(layer, "compressor", compressed_rotary_, entries_);
  if (sight.indexed) compress(layer, "indexer", index_rotary_, index_entries_);
  project_heads(layer, sight.rotary);
  if (sight.indexed) {
    indexer_.choose(layer, normed, query_latent_, index_entries_, rate, index_rotary_);
  }
  team().for_each(normed.count(),
                  [&](int64_t token, size_t member) { attend(token, sight, scratch_[member]); });
  narrow_groups(layer);
  add_projection(layer, "attention.out", narrowed_, sum);
}

void CompressedAttention::project_heads(int layer, const Rotary& rotary) {
  project(layer, "attention.kv", keys_);
  normalise(layer, "attention.kv_norm", keys_, keys_);
  project(layer, "attention.q_down", query_latent_);
  normalise(layer, "attention.q_down_norm", query_latent_, query_latent_);
  take_input(query_latent_);
  project(layer, "attention.q_up", heads_);
  const std::vector<float> ones(static_cast<size_t>(size_), 1);
  team().for_each(keys_.count(), [&](int64_t token, size_t) {
    rotary.rotate(keys_.row(token), token % pass().length);
    for (int64_t first = 0; first < heads_.width(); first += size_) {
      float* head = heads_.row(token) + first;
      rms_norm(head, ones, architecture().norm_eps, head);
      rotary.rotate(head, token % pass().length);
    }
  });
}

void CompressedAttention::compress(int layer, std::string_view compressor, const Rotary& rotary,
                                   Activations& entries) {
  project(layer, fmt::format("{}.kv", compressor), vectors_);
  project(layer, fmt::format("{}.gate", compressor), gates_);
  const std::vector<float> positions = read(layer, fmt::format("{}.positions", compressor));
  const std::vector<float> norm = read(layer, fmt::format("{}.norm", compressor));
  const int64_t rate = compression_rate(settings(), layer);
  const int64_t size = std::ssize(norm);
  const int64_t width = vectors_.width();
  const int64_t groups = pass().length / rate;
  entries.resize(vectors_.count() / pass().length * groups, size);
  team().for_each(entries.count(), [&](int64_t entry, size_t) {
    const int64_t position = entry % groups * rate;
    const int64_t start = entry / groups * pass().length + position;
    // Where groups overlap, the tokens of the one before give the first halves of their rows.
    const int64_t earlier = width > size && position > 0 ? rate : 0;
    std::vector<float> shares(static_cast<size_t>(earlier + rate));
    for (int64_t channel = 0; channel < size; ++channel) {
      const auto column = [&](int64_t member) {
        return member < earlier ? channel : width - size + channel;
      };
      for (int64_t member = 0; member < earlier + rate; ++member) {
        shares[member] = gates_.row(start - earlier + member)[column(member)] +
                         positions[member % rate * width + column(member)];
      }
      softmax(shares, 1, -std::numeric_limits<float>::infinity());
      float& pooled = entries.row(entry)[channel] = 0;
      for (int64_t member = 0; member < earlier + rate; ++member) {
        pooled += shares[member] * vectors_.row(start - earlier + member)[column(member)];
      }
    }
    rms_norm(entries.row(entry), norm, architecture().norm_eps, entries.row(entry));
    rotary.rotate(entries.row(entry), position);
  });
}

void CompressedAttention::attend(int64_t token, const Sight& sight, Scratch& scratch) {
  const int64_t length = pass().length;
  const int64_t heads = heads_.width() / size_;
  const int64_t recent = std::min(token % length + 1, window_);
  const int64_t earlier = sight.rate == 0 ? 0 : (token % length + 1) / sight.rate;
  const int64_t first_entry = earlier == 0 ? 0 : token / length * (length / sight.rate);

  scratch.queries.resize(heads, size_);
  for (int64_t head = 0; head < heads; ++head) {
    scratch.queries.set(head, heads_.row(token) + head * size_);
  }
  Activations& scores = scratch.scores;
  scores.resize(heads, recent + earlier);
  multiply_rows(keys_, token + 1 - recent, recent, scratch.queries, scores.row(0), scores.width());
  if (earlier > 0) {
    multiply_rows(entries_, first_entry, earlier, scratch.queries, scores.row(0) + recent,
                  scores.width());
  }
  scratch.from_entries.resize(static_cast<size_t>(size_));
  for (int64_t head = 0; head < heads; ++head) {
    const std::span shares(scores.row(head), static_cast<size_t>(scores.width()));
    if (sight.indexed) indexer_.mask(token, shares.subspan(static_cast<size_t>(recent)));
    softmax(shares, 1 / std::sqrt(static_cast<float>(size_)), sight.sinks[head]);
    float* gathered = heads_.row(token) + head * size_;
    blend({keys_.row(token + 1 - recent), size_, recent, size_}, shares.data(), gathered);
    if (earlier > 0) {
      blend({entries_.row(first_entry), size_, earlier, size_}, shares.data() + recent,
            scratch.from_entries.data());
      for (int64_t i = 0; i < size_; ++i) gathered[i] += scratch.from_entries[i];
    }
    // The values were rotated as keys, so this leaves them rotated by their distance.
    sight.rotary.rotate_back(gathered, token % length);
  }
}

void CompressedAttention::narrow_groups(int layer) {
  const size_t matrix = model().index(layer, "attention.out_down");
  const int64_t rank = settings()[kOutputRank];
  const int64_t width = model()[matrix].size[kColumn];
  narrowed_.resize(heads_.count(), model()[matrix].size[kRow]);
  Operand in;
  in.resize(heads_.count(), width);
  for (int64_t group = 0; group < settings()[kOutputGroups]; ++group) {
    team().for_each(heads_.count(), [&](int64_t token, size_t) {
      in.set(token, heads_.row(token) + group * width);
    });
    const Product product{
        .parameter = matrix, .in = &in, .out = narrowed_.row(0), .rows = Range{group * rank, rank}};
    projector().apply({&product, 1});
  }
}

}  // namespace reloom

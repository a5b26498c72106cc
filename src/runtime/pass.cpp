#include "runtime/pass.h"

namespace reloom {
namespace {

int64_t mean_layer_bytes(const Source& source) {
  int64_t bytes = 0;
  for (const SourceChunk& chunk : source.chunks()) {
    bytes += volume(chunk.box().shape) * size_of(chunk.dtype());
  }
  return bytes / std::max(source.model().layers(), 1);
}

}  // namespace

int64_t check_tokens(const Tokens& tokens, int64_t vocab) {
  const int64_t count = std::ssize(tokens.ids);
  if (count == 0) fail("there are no tokens; give at least one");
  if (tokens.sequences < 1 || count % tokens.sequences != 0) {
    fail("{} tokens do not make {} sequences of one length", count, tokens.sequences);
  }
  const int64_t length = count / tokens.sequences;
  for (int64_t index = 0; index < count; ++index) {
    const int64_t id = tokens.ids[index];
    if (id >= 0 && id < vocab) continue;
    fail("token {} of sequence {} is {}, but the model's vocabulary is 0 to {}", index % length,
         index / length, id, vocab - 1);
  }
  return length;
}

int team_size(const Runner& runner) { return runner.workers_for(Gatherer::kScratch + kMiB); }

Pass::Pass(CheckedReader& reader, const Tokens& tokens, Team& team, Routing* given)
    : projector_(reader, team),
      architecture_(projector_.model()),
      attention_(projector_, architecture_, check_tokens(tokens, architecture_.vocab)),
      mlp_(projector_, architecture_, given),
      layer_bytes_(mean_layer_bytes(reader.source())) {
  team.runner().expect(layer_bytes_ * projector_.model().layers());
  hidden_.resize(std::ssize(tokens.ids), architecture_.hidden);
  const size_t embedding = projector_.model().embedding();
  team.for_each(tokens.ids.size(), [&](int64_t token, size_t member) {
    projector_.read_row(embedding, tokens.ids[token], hidden_.row(token), member);
  });
}

void Pass::normalise(size_t norm, Range tokens) {
  const std::vector<float> weight = projector_.read_vector(norm);
  const double epsilon = architecture_.norm_eps;
  normed_.resize(tokens.size, hidden_.width());
  projector_.team().for_each(tokens.size, [&](int64_t index, size_t) {
    rms_norm(hidden_.row(tokens.begin + index), weight, epsilon, normed_.row(index));
  });
}

void Pass::run_layer() {
  const int layer = layers_done_++;
  normalise(projector_.model().index(layer, "attention.norm"), {0, hidden_.count()});
  attention_.add(layer, normed_, hidden_);
  normalise(projector_.model().index(layer, "mlp.norm"), {0, hidden_.count()});
  mlp_.add(layer, normed_, hidden_);
  projector_.team().runner().advance(layer_bytes_);
}

void Pass::logits(Range tokens, float* out) {
  while (!finished()) run_layer();
  normalise(projector_.model().index("final_norm"), tokens);
  Operand in;
  in.resize(tokens.size, normed_.width());
  for (int64_t index = 0; index < tokens.size; ++index) in.set(index, normed_.row(index));
  const Product head{projector_.model().head(), &in, out};
  projector_.apply({&head, 1});
}

}  // namespace reloom

#include "runtime/pass.h"
#include "models/modules/decoder.h"
#include "models/modules/score_head.h"
#include "runtime/steps.h"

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
      stream_(make_stream(
          {projector_, architecture_, tokens, check_tokens(tokens, architecture_.vocab), given})),
      layer_bytes_(mean_layer_bytes(reader.source())) {
  team.runner().expect(layer_bytes_ * projector_.model().layers());
  stream_->embed();
}

void Pass::run_layer() {
  stream_->run_layer(layers_done_++);
  projector_.team().runner().advance(layer_bytes_);
}

void Pass::logits(Range tokens, float* out) {
  while (!finished()) run_layer();
  stream_->finish(tokens, normed_);
  Operand in;
  in.resize(tokens.size, normed_.width());
  for (int64_t index = 0; index < tokens.size; ++index) in.set(index, normed_.row(index));
  const Model& model = projector_.model();
  const Settings& settings = model.settings();
  const Product head{has_language_head(settings) ? model.head() : model.index("score"), &in, out};
  projector_.apply({&head, 1});
  if (!has_language_head(settings)) return;

  const auto divisor = static_cast<float>(settings[kLogitsDivisor]);
  const auto cap = static_cast<float>(settings[kLogitCap]);
  if (divisor == 1 && cap == 0) return;
  const int64_t vocab = architecture_.vocab;
  projector_.team().for_each(tokens.size, [&](int64_t token, size_t) {
    for (float& logit : std::span(out + token * vocab, static_cast<size_t>(vocab))) {
      logit /= divisor;
      if (cap != 0) logit = std::tanh(logit / cap) * cap;
    }
  });
}

}  // namespace reloom

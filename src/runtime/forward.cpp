#include "runtime/forward.h"

#include "models/modules/decoder.h"
#include "runtime/pass.h"

namespace reloom {

Tensor compute_logits(CheckedReader& reader, const Tokens& tokens, Runner& runner) {
  Team team(runner, team_size(runner));
  Pass pass(reader, tokens, team);
  const int64_t count = std::ssize(tokens.ids);
  const int64_t vocab = reader.source().model().settings()[kVocab];
  Tensor logits{{"logits", "f32", {tokens.sequences, count / tokens.sequences, vocab}},
                allocate(volume({count, vocab, size_of(DType::kF32)}))};
  pass.logits({0, count}, reinterpret_cast<float*>(logits.data.get()));
  reader.settle();
  runner.poll();
  return logits;
}

}  // namespace reloom

#include "runtime/forward.h"

#include "models/modules/score_head.h"
#include "runtime/pass.h"
#include "source/replicas.h"

namespace reloom {

Tensor compute_logits(CheckedReader& reader, const Tokens& tokens, Runner& runner) {
  Team team(runner, team_size(runner));
  Pass pass(reader, tokens, team);
  check_replicas(reader, runner);
  const int64_t count = std::ssize(tokens.ids);
  const int64_t width = output_width(reader.source().model().settings());
  Tensor logits{{"logits", "f32", {tokens.sequences, count / tokens.sequences, width}},
                allocate(volume({count, width, size_of(DType::kF32)}))};
  pass.logits({0, count}, reinterpret_cast<float*>(logits.data.get()));
  reader.settle();
  runner.poll();
  return logits;
}

}  // namespace reloom

#include "adapters/survival.h"
#include "api/state.h"
#include "save/like.h"
#include "save/tensor_reader.h"

namespace reloom {

struct TensorStream::State {
  State(const Checkpoint& checkpoint, const Target& target)
      : reader(checkpoint, target, WeightsAccess::release(target)) {}

  TensorReader reader;
  KeptTeam team;
  Turns<> turns;
  size_t next = 0;
};

TensorStream::TensorStream(std::shared_ptr<State> state) : state_(std::move(state)) {}

TensorStream Weights::tensors(const Target& target, const RunOptions& run) const {
  return public_call([&] {
    const Checkpoint* release = WeightsAccess::release(target);
    // An engine keeps the towers that it is not sent.
    auto stream = std::make_shared<TensorStream::State>(
        release != nullptr && target.layout == "hf" ? completed_from(*release, state_->checkpoint)
                                                    : state_->checkpoint,
        target);
    if (!names_rounding(target)) {
      Runner runner(run);
      check_survival(state_->checkpoint, target, stream->reader.tensors(), runner);
    }
    return TensorStream(std::move(stream));
  });
}

std::optional<Tensor> TensorStream::next(const RunOptions& run) {
  return public_call([&]() -> std::optional<Tensor> {
    const std::scoped_lock lock(state_->turns.mutex());
    if (state_->next == state_->reader.size()) return std::nullopt;
    Runner runner(run);
    Tensor tensor = state_->reader.read(state_->next, runner, &state_->team);
    if (++state_->next == state_->reader.size()) state_->team.disband();
    return tensor;
  });
}

}  // namespace reloom

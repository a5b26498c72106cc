#include "api/state.h"
#include "base/buffer.h"
#include "checkpoint/arrangement.h"
#include "plan/executor.h"
#include "plan/replicas.h"

namespace reloom {

struct TensorStream::State {
  State(const Checkpoint& checkpoint, const Target& target)
      : source(checkpoint.source), arrangement(checkpoint, target), reader(*source) {}

  std::shared_ptr<const Source> source;
  Arrangement arrangement;
  CheckedReader reader;
  std::mutex mutex;
  size_t next = 0;
};

TensorStream::TensorStream(std::shared_ptr<State> state) : state_(std::move(state)) {}

TensorStream Weights::tensors(const Target& target) const {
  return public_call([&] {
    state_->checkpoint.source->require_flawless();
    return TensorStream(std::make_shared<TensorStream::State>(state_->checkpoint, target));
  });
}

std::optional<Tensor> TensorStream::next(const RunOptions& run) {
  return public_call([&]() -> std::optional<Tensor> {
    const std::scoped_lock lock(state_->mutex);
    if (state_->next == state_->arrangement.tensors().size()) return std::nullopt;
    Runner runner(run);
    if (state_->next == 0) check_replicas(state_->reader, runner);
    const OutputTensor& output = state_->arrangement.tensors()[state_->next];
    const Dims shape = output.shape();
    Tensor tensor{{output.name(), std::string(name_of(output.dtype)), {shape.begin(), shape.end()}},
                  allocate(output.bytes(output.stored->shape))};
    read_tensor(state_->reader, output, tensor.data.get(), runner);
    ++state_->next;
    return tensor;
  });
}

}  // namespace reloom

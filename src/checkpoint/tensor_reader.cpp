#include "checkpoint/tensor_reader.h"

#include "base/buffer.h"
#include "plan/executor.h"
#include "plan/replicas.h"

namespace reloom {
namespace {

std::shared_ptr<const Source> flawless_source(const Checkpoint& checkpoint) {
  checkpoint.source->require_flawless();
  return checkpoint.source;
}

}  // namespace

TensorReader::TensorReader(const Checkpoint& checkpoint, const Target& target)
    : source_(flawless_source(checkpoint)), arrangement_(checkpoint, target), reader_(*source_) {}

TensorInfo TensorReader::info(size_t index) const {
  const OutputTensor& output = arrangement_.tensors().at(index);
  const Dims shape = output.shape();
  return {output.name(), std::string(name_of(output.dtype)), {shape.begin(), shape.end()}};
}

Tensor TensorReader::read(size_t index, Runner& runner) {
  const std::scoped_lock lock(mutex_);
  if (!replicas_checked_) check_replicas(reader_, runner);
  replicas_checked_ = true;
  const OutputTensor& output = arrangement_.tensors().at(index);
  Tensor tensor{info(index), allocate(output.bytes(output.stored->shape))};
  read_tensor(reader_, output, tensor.data.get(), runner);
  return tensor;
}

}  // namespace reloom

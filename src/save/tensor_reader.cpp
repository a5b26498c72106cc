#include "save/tensor_reader.h"

#include "base/buffer.h"
#include "plan/executor.h"
#include "source/replicas.h"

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

Tensor TensorReader::read(size_t index, Runner& runner, KeptTeam* team) {
  const std::scoped_lock lock(turns_.mutex());
  if (!replicas_checked_) check_replicas(reader_, runner);
  replicas_checked_ = true;
  const OutputTensor& output = arrangement_.tensors().at(index);
  Tensor tensor;
  if (!output.encodes) {
    tensor = allocated(index);
    read_tensor(reader_, output, tensor.data.get(), runner, nullptr, team);
    return tensor;
  }
  const bool wants_scales = output.plane == Plane::kScales;
  if (!wants_scales || !scales_ || scales_->info.name != output.name()) {
    const size_t codes = wants_scales ? index - 1 : index;
    tensor = allocated(codes);
    Tensor scales = allocated(codes + 1);
    read_tensor(reader_, arrangement_.tensors()[codes], tensor.data.get(), runner,
                scales.data.get(), team);
    scales_ = std::move(scales);
  }
  return wants_scales ? std::exchange(scales_, std::nullopt).value_or(Tensor{}) : tensor;
}

Tensor TensorReader::allocated(size_t index) const {
  const OutputTensor& output = arrangement_.tensors()[index];
  return {info(index), allocate_result(output.bytes(output.stored->shape))};
}

}  // namespace reloom

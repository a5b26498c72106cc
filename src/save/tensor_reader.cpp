#include "save/tensor_reader.h"

#include <utility>
#include <vector>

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

TensorReader::TensorReader(const Checkpoint& checkpoint, const Target& target,
                           const Checkpoint* release)
    : source_(flawless_source(checkpoint)),
      long_shapes_(checkpoint.long_shapes),
      arrangement_(checkpoint, target, release),
      reader_(*source_) {}

TensorInfo TensorReader::info(size_t index) const {
  const OutputTensor& output = arrangement_.tensors().at(index);
  return {output.name(), std::string(name_of(output.dtype)),
          long_shapes_.of(output.name(), output.shape())};
}

Tensor TensorReader::read(size_t index, Runner& runner, KeptTeam* team) {
  const std::scoped_lock lock(turns_.mutex());
  if (!replicas_checked_) check_replicas(reader_, runner);
  replicas_checked_ = true;
  const OutputTensor& output = arrangement_.tensors().at(index);
  if (!output.encodes) {
    Tensor tensor = allocated(index);
    read_tensor(reader_, output, tensor.data.get(), runner, team);
    return tensor;
  }
  if (!encoded_.contains(index)) encode(index - output.plane, runner, team);
  return std::move(encoded_.extract(index).mapped());
}

void TensorReader::encode(size_t first_plane, Runner& runner, KeptTeam* team) {
  encoded_.clear();
  const OutputTensor& output = arrangement_.tensors()[first_plane];
  std::map<size_t, Tensor> made;
  std::vector<std::byte*> planes;
  while (planes.size() < output.stored->codec->planes.size()) {
    const size_t index = first_plane + planes.size();
    planes.push_back((made[index] = allocated(index)).data.get());
  }
  if (!peaks_) {
    std::vector<const OutputTensor*> all;
    for (const OutputTensor& tensor : tensors()) all.push_back(&tensor);
    peaks_.emplace(*source_, all);
  }
  encode_tensor(reader_, output, planes, *peaks_, runner, team);
  encoded_ = std::move(made);
}

Tensor TensorReader::allocated(size_t index) const {
  const OutputTensor& output = arrangement_.tensors()[index];
  return {info(index), allocate_result(output.bytes(output.stored->shape))};
}

}  // namespace reloom

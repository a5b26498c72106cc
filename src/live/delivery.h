#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "live/exchange.h"

// Sending a model from where it is to the workers of inference engines, in their dtype and
// encoding. A Delivery says what is served, a DeliveryPlan who sends what to whom, and a Packer
// makes the bytes. All ranks work out the same, from names and shapes alone.
namespace reloom {

// A tensor as an engine's loader takes it. Each plane of a quantized weight is one.
struct ServedTensor {
  std::string name;
  DType dtype = DType::kBF16;
  Dims shape;

  [[nodiscard]] int64_t bytes(const Box& box) const { return volume(box.shape) * size_of(dtype); }
};

// The served tensors that are made together: all planes of an encoded weight, or else one tensor.
struct ServedWeight {
  size_t first = 0;
  size_t count = 1;
  // It as it is gathered: in the served dtype, or in the one that it is encoded from. Empty if
  // its bytes are copied from a file.
  std::optional<OutputTensor> values{};
  // If its matrices are each scaled as a whole: the first one's number among all such.
  std::optional<size_t> first_peak{};
};

class Delivery {
 public:
  explicit Delivery(const std::shared_ptr<const Exchange>& exchange);
  // Of a checkpoint that every sender reads for itself. `release` is `target.like`.
  Delivery(Checkpoint checkpoint, const Target& target, const Checkpoint* release);

  // Null for a checkpoint.
  [[nodiscard]] const Exchange* exchange() const { return exchange_.get(); }
  [[nodiscard]] const Checkpoint& checkpoint() const { return checkpoint_; }
  [[nodiscard]] const Source& source() const { return *checkpoint_.source; }
  [[nodiscard]] const Arrangement& arrangement() const { return *arrangement_; }
  // One for each of the arrangement's.
  [[nodiscard]] const std::vector<ServedTensor>& tensors() const { return tensors_; }
  [[nodiscard]] const std::vector<ServedWeight>& weights() const { return weights_; }
  // The weights of each layer, and of each module outside the layers. Engines join and repack
  // tensors within these, so they must arrive together.
  [[nodiscard]] const std::vector<std::vector<size_t>>& layers() const { return layers_; }
  [[nodiscard]] std::vector<size_t> tensors_of(size_t layer) const;
  // The tensors that may hold infinities.
  [[nodiscard]] std::vector<size_t> unbounded() const;
  // The matrices whose largest magnitude the ranks must find together.
  [[nodiscard]] size_t peak_count() const { return peak_count_; }

  // Where a box of a weight's values lies in one of its served tensors. Empty if that is no box.
  [[nodiscard]] std::optional<Box> served_box(size_t tensor, const Box& values) const;

 private:
  void list_weights();

  std::shared_ptr<const Exchange> exchange_;
  Checkpoint checkpoint_;
  std::shared_ptr<const Arrangement> arrangement_;
  std::vector<ServedTensor> tensors_;
  std::vector<ServedWeight> weights_;
  std::vector<std::vector<size_t>> layers_;
  size_t peak_count_ = 0;
};

// A plane's cells for a box of whole blocks, and all its cells. Both count bytes along the last
// axis, and have an axis for each of the values'.
Box cells_of(const OutputTensor& plane, const Box& values);
Dims all_cells_of(const OutputTensor& plane);

}  // namespace reloom

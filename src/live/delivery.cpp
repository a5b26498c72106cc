#include "live/delivery.h"

#include <algorithm>
#include <map>

#include "live/delivery_boxes.h"
#include "live/facts.h"
#include "models/tensor_names.h"
#include "plan/encoder.h"

namespace reloom {

Delivery::Delivery(const std::shared_ptr<const Exchange>& exchange)
    : exchange_(exchange),
      checkpoint_(exchange->checkpoint()),
      arrangement_(exchange, &exchange->arrangement()) {
  list_weights();
}

Delivery::Delivery(Checkpoint checkpoint, const Target& target, const Checkpoint* release)
    : checkpoint_(std::move(checkpoint)) {
  source().require_flawless();
  arrangement_ = std::make_shared<const Arrangement>(checkpoint_, target, release);
  list_weights();
}

void Delivery::list_weights() {
  std::map<std::string, size_t> layer_numbers;
  for (const OutputTensor& output : arrangement_->tensors()) {
    tensors_.push_back({output.name(), output.dtype, output.shape()});
    if (output.is_by_product()) {
      ++weights_.back().count;
      continue;
    }
    const std::string& name = output.stored->name;
    const std::string_view layer = layer_of(name);
    const size_t number =
        layer_numbers.emplace(layer.empty() ? parent_of(name) : layer, layers_.size())
            .first->second;
    if (number == layers_.size()) layers_.emplace_back();
    layers_[number].push_back(weights_.size());

    ServedWeight& weight = weights_.emplace_back(ServedWeight{tensors_.size() - 1});
    if (output.plane == kValues && !output.loose) weight.values = {output.stored, output.dtype};
    if (!output.encodes) continue;
    const StoredTensor& stored = *output.stored;
    const bool narrow = narrowest_dtype(source(), stored.pieces) == DType::kBF16;
    weight.values = {&stored, narrow ? DType::kBF16 : DType::kF32};
    if (exchange_ && stored.codec->peak_of != Codec::Peak::kNone) {
      const Block matrix = matrix_size(stored.shape);
      weight.first_peak = peak_count_;
      peak_count_ += static_cast<size_t>(volume(stored.shape) / (matrix.rows * matrix.columns));
    }
  }
}

std::vector<size_t> Delivery::tensors_of(size_t layer) const {
  std::vector<size_t> numbers;
  for (const size_t index : layers_[layer]) {
    const ServedWeight& weight = weights_[index];
    for (size_t plane = 0; plane < weight.count; ++plane) numbers.push_back(weight.first + plane);
  }
  return numbers;
}

std::vector<size_t> Delivery::unbounded() const {
  const std::vector<size_t> parameters = unbounded_parameters(source().model());
  const auto is_unbounded = [&](const Piece& piece) {
    return std::ranges::count(parameters, piece.parameter) > 0;
  };
  std::vector<size_t> numbers;
  for (size_t tensor = 0; tensor < tensors_.size(); ++tensor) {
    if (std::ranges::any_of(arrangement_->tensors()[tensor].stored->pieces, is_unbounded)) {
      numbers.push_back(tensor);
    }
  }
  return numbers;
}

std::optional<Box> Delivery::served_box(size_t tensor, const Box& values) const {
  const OutputTensor& output = arrangement_->tensors()[tensor];
  const Dims& shape = tensors_[tensor].shape;
  if (values.shape == output.stored->shape) return Box::whole(shape);
  if (output.plane == kValues) return reshaped(values, output.stored->shape, shape);
  Box cells = cells_of(output, values);
  Dims all = all_cells_of(output);
  for (int64_t* bytes : {&cells.origin.back(), &cells.shape.back(), &all.back()}) {
    if (*bytes % size_of(output.dtype) != 0) return std::nullopt;
    *bytes /= size_of(output.dtype);
  }
  return reshaped(cells, all, shape);
}

Box cells_of(const OutputTensor& plane, const Box& values) {
  const Grid& grid = plane.grid;
  const size_t rows = values.shape.size() - 2;
  Box cells = values;
  cells.origin[rows] /= grid.block.rows;
  cells.shape[rows] = ceil_div(values.shape[rows], grid.block.rows);
  cells.origin.back() = values.origin.back() / grid.block.columns * grid.cell_bytes;
  cells.shape.back() = ceil_div(values.shape.back(), grid.block.columns) * grid.cell_bytes;
  return cells;
}

Dims all_cells_of(const OutputTensor& plane) {
  return cells_of(plane, Box::whole(plane.stored->shape)).shape;
}

}  // namespace reloom

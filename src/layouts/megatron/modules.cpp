#include "layouts/megatron/modules.h"

#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "layouts/megatron/layout.h"
#include "layouts/megatron/shard.h"

namespace reloom {
namespace {

// Each rank has its share of every part, and the ranks follow one another.
void order_by_ranks(StoredTensor& tensor, int64_t ranks) {
  const auto axis = static_cast<size_t>(tensor.pieces.front().along[kRow].axis);
  const std::vector<Piece> parts = std::exchange(tensor.pieces, {});
  int64_t position = 0;
  for (int64_t rank = 0; rank < ranks; ++rank) {
    for (Piece piece : parts) {
      Range& rows = piece.region[kRow];
      if (rows.size % ranks != 0) {
        fail("the rows of tensor {} cannot be shared equally among {} ranks", tensor.name, ranks);
      }
      rows.size /= ranks;
      rows.begin += rank * rows.size;
      piece.origin[axis] = std::exchange(position, position + rows.size);
      tensor.pieces.push_back(piece);
    }
  }
}

MegatronPlace place_of_everything(const Model& model, const TensorHeaders& tensors) {
  std::vector<std::string> names;
  names.reserve(tensors.size());
  for (const auto& entry : tensors) names.push_back(entry.first);
  MegatronPlace place;
  place.layers.resize(static_cast<size_t>(megatron_layers(model, held_layer_keys(model, names))));
  std::iota(place.layers.begin(), place.layers.end(), 0);
  return place;
}

}  // namespace

Layout megatron_modules_layout(const Model& model, const TensorHeaders& tensors,
                               const std::function<bool(std::string_view name)>& sectioned,
                               const TensorRanks& ranks) {
  Layout layout = megatron_shard(model, place_of_everything(model, tensors), tensors).layout;
  for (StoredTensor& tensor : layout) {
    if (const Dims& shape = tensors.at(tensor.name).shape; shape != tensor.shape) {
      tensor.declared = shape;
    }
    const Piece& first = tensor.pieces.front();
    if (first.parameter == Piece::kPadding) continue;
    const bool per_expert = model[first.parameter].per_expert;
    const bool fused = tensor.pieces.size() > 1 &&
                       megatron_place_of(model, first.parameter).place.split == Split::kEachPart;
    // GroupedMLP's matrix is another shape's bytes, so a rank's columns of it are no box of those.
    // Some cores also halve each rank's rows of an MLP that has no gate.
    const bool scrambled = (per_expert && first.transposed()) || (sectioned(tensor.name) && !fused);
    if (!scrambled && (!fused || sectioned(tensor.name))) continue;
    const std::optional<int64_t> count = per_expert ? ranks.experts : ranks.dense;
    if (!count || *count < 1) {
      fail(
          "the order of the rows of tensor {} depends on the size of tensor parallelism, which "
          "only the trainer's args or run_config.yaml state, and neither is here",
          tensor.name);
    }
    if (*count == 1) continue;
    if (scrambled) {
      fail("tensor {} is in a form that is not supported at a TP above 1; save as torch_dist",
           tensor.name);
    }
    order_by_ranks(tensor, *count);
  }
  return layout;
}

}  // namespace reloom

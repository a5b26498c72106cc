#include "save/unshifting.h"

#include <algorithm>
#include <cstdint>

#include "source/gatherer.h"

namespace reloom {
namespace {

bool is_shifted(const Source& source, size_t parameter) {
  const auto fragments = source.fragments(parameter, 0);
  return !fragments.empty() && fragments.front().shift != 0;
}

bool has_bf16_neighbours(const Source& source, size_t parameter) {
  const Model& model = source.model();
  for (size_t other = 0; other < model.parameters().size(); ++other) {
    const bool beside = other != parameter && model[other].module == model[parameter].module &&
                        model[other].layer == model[parameter].layer;
    if (beside && source.storage(other).origin.dtype != DType::kBF16) return false;
  }
  return true;
}

bool fits_bf16(const Source& source, size_t index) {
  const Parameter& parameter = source.model()[index];
  std::vector<std::uint32_t> bits(static_cast<size_t>(parameter.values()));
  const Request request{index,
                        parameter.whole(),
                        reinterpret_cast<std::byte*>(bits.data()),
                        {parameter.values(), parameter.size[kColumn], 1}};
  CheckedReader reader(source);
  Gatherer(reader).gather({&request, 1});
  return std::ranges::all_of(bits, [](std::uint32_t value) { return (value & 0xFFFFU) == 0; });
}

}  // namespace

void narrow_unshifted(const Source& source, std::vector<OutputTensor>& tensors) {
  for (OutputTensor& tensor : tensors) {
    const StoredTensor& stored = *tensor.stored;
    const size_t parameter = stored.pieces.front().parameter;
    if (stored.pieces.size() != 1 || stored.shift != 0 || stored.codec ||
        parameter == Piece::kPadding || !is_shifted(source, parameter)) {
      continue;
    }
    if (has_bf16_neighbours(source, parameter) && fits_bf16(source, parameter)) {
      tensor.dtype = DType::kBF16;
    }
  }
}

}  // namespace reloom

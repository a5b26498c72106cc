#include "adapters/rounding.h"

#include <algorithm>

#include "kernels/quantize.h"

namespace reloom {
namespace {

std::byte* bytes_of(std::span<float> values) { return std::as_writable_bytes(values).data(); }

bool round_to_fp8(const Rounding& rounding, std::span<float> values, int64_t columns) {
  const Fp8Block block = rounding.block;
  const int64_t rows = std::ssize(values) / columns;
  std::vector<std::byte> codes(static_cast<size_t>(std::min(block.rows, rows) * columns));
  std::vector<float> scales(static_cast<size_t>(ceil_div(columns, block.columns)));
  const int64_t stride = columns * size_of(DType::kF32);
  for (int64_t first = 0; first < rows; first += block.rows) {
    std::byte* band = bytes_of(values) + first * stride;
    const int64_t count = std::min(block.rows, rows - first);
    if (!encode_fp8({Encoding::kF32, {{band}, stride}, {}, count, columns},
                    {block.columns, rounding.power_of_two_scales}, {{codes.data()}, columns},
                    bytes_of(scales), nullptr)) {
      return false;
    }
    for (int64_t row = 0; row < count; ++row) {
      decode_fp8({std::span(codes).subspan(row * columns, columns), scales.data(), block.columns},
                 band + row * stride);
    }
  }
  return true;
}

}  // namespace

Roundings roundings_of(const Model& model, std::span<const OutputTensor> tensors) {
  Roundings roundings(model.parameters().size());
  for (const OutputTensor& tensor : tensors) {
    Rounding rounding{Encoding::kMxfp4, {1, kMxfp4Block}};
    if (tensor.plane == Plane::kValues) rounding = {plain_encoding(tensor.dtype)};
    if (tensor.block) rounding = {Encoding::kFp8, *tensor.block, tensor.power_of_two_scales};
    for (const Piece& piece : tensor.stored->pieces) {
      if (piece.parameter != Piece::kPadding) roundings[piece.parameter] = rounding;
    }
  }
  return roundings;
}

bool round_rows(const Rounding& rounding, std::span<float> values, int64_t columns) {
  const Encoding encoding = rounding.encoding;
  if (encoding == Encoding::kF32) return true;
  if (encoding == Encoding::kFp8) return round_to_fp8(rounding, values, columns);
  // No block spans two rows, so they can be taken for one.
  const int64_t count = std::ssize(values);
  const SourceLines exact{Encoding::kF32, {{bytes_of(values)}}, {}, 1, count};
  std::vector<std::byte> narrow(static_cast<size_t>(count * size_of(DType::kBF16)));
  std::byte* scales = narrow.data() + count / 2;
  Loss unused;
  const bool fits = encoding == Encoding::kMxfp4
                        ? encode_mxfp4(exact, {{narrow.data()}}, {{scales}}, unused)
                        : convert_lines(exact, exact_dtype(encoding), {{narrow.data()}});
  return fits && convert_lines({encoding, {{narrow.data()}}, {{scales}}, 1, count}, DType::kF32,
                               {{bytes_of(values)}});
}

}  // namespace reloom

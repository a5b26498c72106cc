#include "codecs/round_trip.h"

#include <cmath>
#include <vector>

#include "codecs/codec.h"
#include "kernels/magnitude.h"

namespace reloom {
namespace {

bool round_to_dtype(DType dtype, std::byte* values, int64_t count) {
  if (dtype == DType::kF32) return true;
  std::vector<std::byte> narrow(static_cast<size_t>(count * size_of(dtype)));
  return convert_lines({Encoding::kF32, {{values}}, {}, 1, count}, dtype, {{narrow.data()}}) &&
         convert_lines({plain_encoding(dtype), {{narrow.data()}}, {}, 1, count}, DType::kF32,
                       {{values}});
}

}  // namespace

Block block_of(const Format& format) { return format.codec ? format.codec->block() : Block{}; }

bool round_rows(const Format& format, std::span<float> values, int64_t columns) {
  const std::span<std::byte> bytes = std::as_writable_bytes(values);
  if (!format.codec) return round_to_dtype(format.dtype, bytes.data(), std::ssize(values));
  const Codec& codec = *format.codec;
  const int64_t rows = std::ssize(values) / columns;
  Window window{{rows, columns}, {0, rows}, {0, columns}};
  std::vector<std::vector<std::byte>> planes(codec.planes.size());
  for (size_t plane = 0; plane < planes.size(); ++plane) {
    const DType dtype = codec.planes[plane].dtypes.front();
    const Grid grid = codec.grid(plane, {rows, columns}, dtype);
    planes[plane].resize(static_cast<size_t>(grid.rows * grid.line_bytes()));
    window.planes[plane] = {planes[plane].data(), grid.line_bytes(), dtype, grid.block.rows};
  }
  const float peak =
      codec.peak_of == Codec::Peak::kNone ? 0 : largest_magnitude(bytes, DType::kF32);
  const int64_t stride = columns * size_of(DType::kF32);
  if (!std::isfinite(peak) ||
      !codec.encode({Encoding::kF32, {{bytes.data()}, stride}, {}, rows, columns}, {peak}, window,
                    nullptr)) {
    return false;
  }
  codec.decode(window, {{bytes.data()}, stride});
  return true;
}

}  // namespace reloom

#include "source/fp8_source.h"

#include <tuple>

#include "base/buffer.h"
#include "kernels/quantize.h"

namespace reloom {
namespace {

constexpr int64_t kValueBytes = sizeof(float);
// Codes that are read at once. They stay in a core's own cache.
constexpr int64_t kStep = 256 * kKiB;

void check_pair(const std::string& name, const ContainerTensor& codes,
                const ContainerTensor* scales, std::optional<Fp8Block> block) {
  const std::string& file = codes.chunks.front().blob->name();
  if (!block) {
    fail("tensor {} in {} is FP8, but the config has no quantization_config that gives its blocks",
         name, file);
  }
  if (scales == nullptr) {
    fail(
        "missing tensor {}{}, the scales of an FP8 tensor in {}. Check that the checkpoint is "
        "complete",
        name, kFp8ScalesSuffix, file);
  }
  if (codes.shape.size() < 2) fail("tensor {} in {} is FP8, but is no matrix", name, file);
  const Dims expected = fp8_scales_shape(codes.shape, *block);
  if (!is_weight_dtype(scales->dtype) || scales->shape != expected) {
    fail("tensor {}{} is {} {}, but blocks of {} x {} imply floats of shape {}", name,
         kFp8ScalesSuffix, name_of(scales->dtype), to_string(scales->shape), block->rows,
         block->columns, to_string(expected));
  }
}

}  // namespace

Dims fp8_scales_shape(Dims shape, Fp8Block block) {
  shape[shape.size() - 2] = ceil_div(shape[shape.size() - 2], block.rows);
  shape.back() = ceil_div(shape.back(), block.columns);
  return shape;
}

Fp8Blob::Fp8Blob(ContainerTensor codes, ContainerTensor scales, Fp8Block block)
    : Blob(codes.chunks.front().blob->name(), checked_mul(volume(codes.shape), kValueBytes)),
      codes_(std::move(codes)),
      scales_(std::move(scales)),
      block_(block) {}

const Fp8Blob::Planes* Fp8Blob::planes_of(const Piece& piece) const {
  const size_t row_axis = codes_.shape.size() - 2;
  const int64_t rows = codes_.shape[row_axis];
  const Range own{piece.origin[row_axis], piece.region[kRow].size};
  if (row_axis > 1 || piece.transposed() || piece.along[kRow].step != 1 ||
      piece.region[kColumn].size != codes_.shape.back() || own.begin % block_.rows != 0 ||
      (own.end() % block_.rows != 0 && own.end() != rows)) {
    return nullptr;
  }
  const int64_t matrix = row_axis == 0 ? 0 : piece.origin[0];
  const int64_t line = matrix * rows + own.begin;
  const int64_t grid_row = matrix * scales_.shape[row_axis] + own.begin / block_.rows;
  Planes planes{codes_.chunks.front(), scales_.chunks.front()};
  planes.codes.offset += line * codes_.shape.back();
  planes.scales.offset += grid_row * scales_.shape.back() * size_of(scales_.dtype);
  const std::scoped_lock lock(mutex_);
  return &planes_.try_emplace(line, std::move(planes)).first->second;
}

std::vector<float> Fp8Blob::read_scales(int64_t first, int64_t count) const {
  const Chunk& chunk = scales_.chunks.front();
  const int64_t row_bytes = scales_.shape.back() * size_of(scales_.dtype);
  const std::string bytes =
      chunk.blob->read_string(chunk.offset + first * row_bytes, count * row_bytes);
  std::vector<float> scales(static_cast<size_t>(count * scales_.shape.back()));
  const auto* from = reinterpret_cast<const std::byte*>(bytes.data());
  std::ignore = convert_lines({plain_encoding(scales_.dtype), {{from}}, {}, 1, std::ssize(scales)},
                              DType::kF32, {{reinterpret_cast<std::byte*>(scales.data())}});
  return scales;
}

void Fp8Blob::read_checked(int64_t offset, std::span<std::byte> out) const {
  if (offset % kValueBytes != 0 || out.size() % kValueBytes != 0)
    fail("{} is read by whole values", name());
  const int64_t rows = codes_.shape[codes_.shape.size() - 2];
  const int64_t columns = codes_.shape.back();
  const auto grid_row = [&](int64_t value) {
    const int64_t line = value / columns;
    return line / rows * ceil_div(rows, block_.rows) + line % rows / block_.rows;
  };
  thread_local Buffer buffer;
  std::byte* codes = buffer.reserve(kStep);
  const Chunk& chunk = codes_.chunks.front();
  const int64_t start = offset / kValueBytes;
  const int64_t end = start + std::ssize(out) / kValueBytes;
  for (int64_t first = start; first < end; first += kStep) {
    const int64_t last = std::min(first + kStep, end);
    chunk.blob->read(chunk.offset + first, {codes, static_cast<size_t>(last - first)});
    const int64_t top = grid_row(first);
    const std::vector<float> scales = read_scales(top, grid_row(last - 1) - top + 1);
    for (int64_t at = first; at < last;) {
      const int64_t column = at % columns;
      const int64_t count = std::min(columns - column, last - at);
      const float* scale =
          &scales[(grid_row(at) - top) * scales_.shape.back() + column / block_.columns];
      decode_fp8({{codes + (at - first), static_cast<size_t>(count)},
                  scale,
                  block_.columns,
                  column % block_.columns},
                 out.data() + (at - start) * kValueBytes);
      at += count;
    }
  }
}

void decode_fp8_tensors(Container& container, std::optional<Fp8Block> block) {
  for (auto& [name, tensor] : container) {
    if (tensor.dtype != DType::kF8E4M3) continue;
    const auto scales = container.find(name + std::string(kFp8ScalesSuffix));
    check_pair(name, tensor, scales == container.end() ? nullptr : &scales->second, block);
    const Dims shape = tensor.shape;
    const auto blob = std::make_shared<Fp8Blob>(std::move(tensor), std::move(scales->second),
                                                block.value_or(Fp8Block{}));
    tensor = {DType::kF32, shape, {{Box::whole(shape), blob, 0, blob->size()}}, Encoding::kFp8};
    container.erase(scales);
  }
}

}  // namespace reloom

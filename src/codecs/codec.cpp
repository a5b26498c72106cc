#include "codecs/codec.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace reloom {
namespace {

int64_t common_side(int64_t a, int64_t b) {
  return std::max(a, b) == Block::kAll ? Block::kAll : std::lcm(a, b);
}

}  // namespace

Codec::Codec(CodecTraits traits, Naming naming)
    : CodecTraits(std::move(traits)), dialect(naming.dialect), naming_(std::move(naming)) {
  const bool turned =
      std::ranges::any_of(planes, &Plane::transposed) || std::ranges::any_of(planes, &Plane::flat);
  if (planes.empty() || planes.size() > Window::kMostPlanes ||
      planes.size() != naming_.suffixes.size() || (turned && writing == Writing::kByEncoding)) {
    fail("internal error: the planes of {} are not supported", name);
  }
  for (const Plane& plane : planes) {
    if (plane.flat) block_ = kWholeMatrix;
    if (plane.flat || plane.block == kWholeMatrix) continue;
    const auto [rows, columns] = plane.block;
    block_ = {common_side(block_.rows, rows), common_side(block_.columns, columns)};
    if (columns != Block::kAll) column_unit_ = std::lcm(column_unit_, columns);
  }
}

bool Codec::encode(const SourceLines& /*in*/, const Scaling& /*scaling*/, const Window& /*window*/,
                   Loss* /*loss*/) const {
  fail("internal error: {} has no encoder", name);
}

float Codec::capacity(const Window& /*window*/) const {
  fail("internal error: {} has no scale for a whole matrix", name);
}

Dims Codec::plane_shape(size_t plane, const Dims& values) const {
  if (planes[plane].flat) return {ceil_div(volume(values), planes[plane].block.columns)};
  const size_t last = values.size() - 1;
  Dims shape = values;
  shape[last - 1] = ceil_div(values[last - 1], planes[plane].block.rows);
  shape[last] = ceil_div(values[last], planes[plane].block.columns);
  if (planes[plane].transposed) std::swap(shape[last - 1], shape[last]);
  return shape;
}

bool Codec::accepts(size_t plane, const Dims& shape, const Dims& values) const {
  return shape == plane_shape(plane, values);
}

Dims Codec::values_shape(std::span<const HeldPlane> held) const {
  const Plane& plane = planes.front();
  const HeldPlane& codes = held.front();
  // Its first two axes scale the matrix's, and any others follow them.
  Dims cell = plane_shape(0, {plane.block.rows, plane.block.columns});
  if (cell.size() >= 2 && codes.shape.size() >= cell.size()) {
    Dims values(std::span(codes.shape.begin(), codes.shape.size() - cell.size() + 2));
    const size_t last = values.size() - 1;
    if (plane.transposed) {
      std::swap(values[last - 1], values[last]);
      std::swap(cell[0], cell[1]);
    }
    values[last - 1] = checked_mul(values[last - 1] / cell[0], plane.block.rows);
    values[last] = checked_mul(values[last] / cell[1], plane.block.columns);
    if (accepts(0, codes.shape, values)) return values;
  }
  fail("tensor {} has shape {}, which is no matrix in {}", codes.name, to_string(codes.shape),
       name);
}

CodecPtr Codec::bound_to(const Dims& /*values*/, std::span<const HeldPlane> /*held*/) const {
  return nullptr;
}

std::vector<std::uint8_t> Codec::likely_bytes(size_t /*plane*/, double /*deviation*/) const {
  return {};
}

bool Codec::applies_to(std::string_view tensor) const {
  return !naming_.applies || naming_.applies(tensor);
}

std::string Codec::plane_name(size_t plane, std::string_view tensor) const {
  if (tensor.ends_with(naming_.replaces)) tensor.remove_suffix(naming_.replaces.size());
  return std::string(tensor).append(naming_.suffixes[plane]);
}

std::optional<std::string> Codec::tensor_with_codes(std::string_view key) const {
  const std::string& suffix = naming_.suffixes.front();
  if (!key.ends_with(suffix)) return std::nullopt;
  key.remove_suffix(suffix.size());
  return std::string(key).append(naming_.replaces);
}

DType Codec::decoded_dtype(DType usual) const {
  // Their releases are bf16 models, whatever else they keep in f32.
  return fused || name == "fp8-block" ? DType::kBF16 : usual;
}

void Codec::check_shape(std::string_view tensor, const Dims& values) const {
  if (values.size() < 2) fail("tensor {} is no matrix, so it cannot be {}", tensor, name);
  if (!ragged && values.back() % column_unit_ != 0) {
    fail("{} needs rows of whole {}-value blocks, but the config gives tensor {} the shape {}",
         name, column_unit_, tensor, to_string(values));
  }
}

Grid Codec::grid(size_t plane, const Dims& values, DType dtype) const {
  return {planes[plane].block, planes[plane].flat ? Dims{1, volume(values)} : values,
          checked_mul(volume(plane_shape(plane, values)), size_of(dtype))};
}

bool Codec::decodes_like(const Codec& other) const {
  const auto alike = [](const Plane& a, const Plane& b) {
    return a.block == b.block && a.transposed == b.transposed && a.flat == b.flat;
  };
  return name == other.name && variant == other.variant &&
         std::ranges::equal(planes, other.planes, alike);
}

void fail_unencodable(std::string_view what) {
  fail("{} holds NaN, infinity or a value near the largest float, and cannot be quantized", what);
}

}  // namespace reloom

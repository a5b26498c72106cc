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
  const bool turned = std::ranges::any_of(planes, &Plane::transposed);
  if (planes.empty() || planes.size() > Window::kMostPlanes ||
      planes.size() != naming_.suffixes.size() || (turned && writing == Writing::kByEncoding)) {
    fail("internal error: the planes of {} are not supported", name);
  }
  for (const Plane& plane : planes) {
    if (plane.block == kWholeMatrix) continue;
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

Codec::Evidence Codec::weigh(const Corners& /*corners*/) const { return Evidence::kAgainst; }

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

void Codec::check_shape(std::string_view tensor, const Dims& values) const {
  if (values.size() < 2) fail("tensor {} is no matrix, so it cannot be {}", tensor, name);
  if (!ragged && values.back() % column_unit_ != 0) {
    fail("{} needs rows of whole {}-value blocks, but the config gives tensor {} the shape {}",
         name, column_unit_, tensor, to_string(values));
  }
}

Grid Codec::grid(size_t plane, const Dims& values, DType dtype) const {
  return {planes[plane].block, values,
          checked_mul(volume(plane_shape(plane, values)), size_of(dtype))};
}

bool Codec::decodes_like(const Codec& other) const {
  const auto alike = [](const Plane& a, const Plane& b) {
    return a.block == b.block && a.transposed == b.transposed;
  };
  return name == other.name && variant == other.variant &&
         std::ranges::equal(planes, other.planes, alike);
}

void fail_unencodable(std::string_view what) {
  fail("{} holds NaN, infinity or a value near the largest float, and cannot be quantized", what);
}

}  // namespace reloom

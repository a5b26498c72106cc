#include "plan/output_tensor.h"

#include "source/fp8_source.h"

namespace reloom {
namespace {

// Whether `next` takes the columns that follow `last`'s, and puts them where they would go on.
bool continues(const Request& last, const Request& next) {
  const Range& columns = last.region[kColumn];
  return last.parameter == next.parameter && last.plane == Plane::kValues &&
         last.strides == next.strides && last.strides[kColumn] != 0 &&
         last.region[kExpert] == next.region[kExpert] && last.region[kRow] == next.region[kRow] &&
         columns.end() == next.region[kColumn].begin &&
         next.to - last.to == columns.size * last.strides[kColumn] * size_of(last.dtype);
}

// Points both planes at the source's own blocks of this matrix, if it has them on the same grid.
bool copy_fp8_blocks(const Source& source, OutputTensor& codes, OutputTensor& scales) {
  const Piece& piece = codes.stored->pieces.front();
  const auto fragments = source.fragments(piece.parameter, piece.region[kExpert].begin);
  if (fragments.size() != 1) return false;
  const auto* blob = dynamic_cast<const Fp8Blob*>(&fragments[0].values->blob());
  if (blob == nullptr || blob->block() != codes.block) return false;
  const Fp8Blob::Planes* planes = blob->planes_of(fragments[0].piece);
  if (planes == nullptr) return false;
  codes.verbatim = &planes->codes;
  scales.verbatim = &planes->scales;
  scales.dtype = blob->scales().dtype;
  return true;
}

void add_planes(const Source& source, const StoredTensor& stored, std::optional<Fp8Block> block,
                std::vector<OutputTensor>& tensors) {
  OutputTensor codes{&stored, Plane::kCodes, block ? DType::kF8E4M3 : DType::kU8, false, block};
  OutputTensor scales = codes.scales();
  const auto is_mxfp4 = [&](const Piece& piece) {
    return source.storage(piece.parameter).encoding == Encoding::kMxfp4;
  };
  if (!(block ? copy_fp8_blocks(source, codes, scales)
              : std::ranges::all_of(stored.pieces, is_mxfp4))) {
    codes.encodes = scales.encodes = true;
    codes.transposes = plain_output_tensor(source, stored, {}).transposes;
  }
  tensors.insert(tensors.end(), {codes, scales});
}

}  // namespace

Dims OutputTensor::shape() const {
  if (!block) return plane_shape(stored->shape, plane);
  return plane == Plane::kScales ? fp8_scales_shape(stored->shape, *block) : stored->shape;
}

int64_t OutputTensor::bytes(const Dims& values) const {
  if (!block) return volume(values) / values_per_element(plane) * size_of(dtype);
  return volume(plane == Plane::kScales ? fp8_scales_shape(values, *block) : values) *
         size_of(dtype);
}

int64_t OutputTensor::offset_of(const Box& band) const {
  if (block) return bytes({band.origin[0], stored->shape[1]});
  const Dims strides = row_major_strides(stored->shape);
  int64_t before = 0;
  for (size_t axis = 0; axis < strides.size(); ++axis) before += band.origin[axis] * strides[axis];
  return bytes({before});
}

OutputTensor OutputTensor::scales() const {
  return {stored, Plane::kScales, block ? DType::kF32 : DType::kU8, false, block, encodes};
}

void OutputTensor::request(const Box& box, std::byte* out, std::vector<Request>& requests) const {
  const int64_t share = values_per_element(plane);
  Dims elements = box.shape;
  elements.back() /= share;
  const Dims strides = row_major_strides(elements);
  const size_t earlier = requests.size();
  for (Piece& piece : stored->pieces_in(box)) {
    piece.origin.back() /= share;
    Request request;
    request.parameter = piece.parameter;
    request.region = piece.region;
    request.to = out + piece.offset(strides) * size_of(dtype);
    for (const Axis axis : kAxes) request.strides[axis] = piece.stride(axis, strides);
    request.dtype = dtype;
    request.plane = plane;
    // Narrow pieces, such as heads, would each read a little of every source row.
    if (requests.size() > earlier && continues(requests.back(), request)) {
      requests.back().region[kColumn].size += request.region[kColumn].size;
    } else {
      requests.push_back(request);
    }
  }
}

OutputTensor plain_output_tensor(const Source& source, const StoredTensor& stored,
                                 std::optional<DType> dtype) {
  std::optional<Encoding> encoding;
  bool transposes = false;
  for (const Piece& piece : stored.pieces) {
    if (piece.parameter == Piece::kPadding) continue;
    const Storage& storage = source.storage(piece.parameter);
    encoding = common_origin(encoding.value_or(storage.origin), storage.origin);
    transposes |= piece.transposed() != storage.transposed;
  }
  const DType own = default_dtype(encoding.value_or(Encoding::kBF16));
  return {&stored, Plane::kValues, dtype.value_or(own), transposes};
}

std::vector<OutputTensor> output_tensors(const Source& source, const Layout& layout,
                                         std::optional<DType> dtype,
                                         std::optional<Fp8Block> block) {
  check_layout(source.model(), layout);
  std::vector<OutputTensor> tensors;
  for (const StoredTensor& stored : layout) {
    if (stored.packed()) {
      add_planes(source, stored, block, tensors);
    } else {
      const size_t first = stored.pieces.front().parameter;
      const bool wide = dtype && first != Piece::kPadding && source.model()[first].keep_f32;
      tensors.push_back(plain_output_tensor(source, stored, wide ? DType::kF32 : dtype));
    }
  }
  return tensors;
}

BandLimits::BandLimits(int64_t memory, int64_t output_bytes)
    : plain(std::min(8 * kMiB, std::max(memory / 8, output_bytes / 65536))),
      transposed(std::clamp(memory * 2 / 5, plain, 128 * kMiB)) {}

int64_t BandLimits::for_box(const OutputTensor& tensor, const Box& box) const {
  if (!tensor.transposes) return plain;
  const size_t rank = box.shape.size();
  return std::clamp(tensor.bytes({box.shape[rank - 2], box.shape[rank - 1]}), plain, transposed);
}

std::vector<Box> cut_into_bands(const OutputTensor& tensor, const Box& box, int64_t limit) {
  if (tensor.bytes(box.shape) <= limit) return {box};
  if (tensor.block) {
    // Whole rows of blocks.
    const int64_t rows = tensor.block->rows;
    const int64_t step = std::max<int64_t>(limit / tensor.bytes({rows, box.shape[1]}), 1) * rows;
    std::vector<Box> bands;
    for (int64_t row = 0; row < box.shape[0]; row += step) {
      bands.push_back({{row, 0}, {std::min(step, box.shape[0] - row), box.shape[1]}});
    }
    return bands;
  }
  // The outermost axis on which one index is within the limit.
  Box band = box;
  size_t axis = 0;
  for (;; ++axis) {
    band.shape[axis] = 1;
    if (axis + 1 == band.shape.size() || tensor.bytes(band.shape) <= limit) break;
  }
  const bool last = axis + 1 == band.shape.size();
  int64_t step = last ? limit / size_of(tensor.dtype) : limit / tensor.bytes(band.shape);
  // Keeps MXFP4 blocks, gate and up pairs and cache lines whole.
  constexpr int64_t kWhole = 2 * kMxfp4Block;
  if (step > kWhole || last) step = std::max(step - step % kWhole, kWhole);

  std::vector<Box> bands;
  const auto end_of = [&](size_t a) { return box.origin[a] + box.shape[a]; };
  while (band.origin[0] < end_of(0)) {
    band.shape[axis] = std::min(step, end_of(axis) - band.origin[axis]);
    bands.push_back(band);
    band.origin[axis] += band.shape[axis];
    for (size_t a = axis; a > 0 && band.origin[a] == end_of(a); --a) {
      band.origin[a] = box.origin[a];
      ++band.origin[a - 1];
    }
  }
  return bands;
}

}  // namespace reloom

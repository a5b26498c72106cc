#include "plan/output_tensor.h"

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

}  // namespace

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
                                         std::optional<DType> dtype) {
  check_layout(source.model(), layout);
  std::vector<OutputTensor> tensors;
  for (const StoredTensor& stored : layout) {
    if (stored.packed()) {
      tensors.push_back({&stored, Plane::kCodes, DType::kU8});
      tensors.push_back({&stored, Plane::kScales, DType::kU8});
    } else {
      const size_t first = stored.pieces.front().parameter;
      const bool wide = dtype && first != Piece::kPadding && source.model()[first].role.needs_f32();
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

#include "plan/output_tensor.h"

#include <algorithm>
#include <iterator>
#include <set>

#include "containers/bytes.h"
#include "plan/copied_planes.h"
#include "plan/fusing.h"
#include "source/indices.h"

namespace reloom {
namespace {

// Whether `next` takes the columns that follow `last`'s, and puts them where they would go on.
bool continues(const Request& last, const Request& next) {
  const Range& columns = last.region[kColumn];
  return last.parameter == next.parameter && last.strides == next.strides &&
         last.strides[kColumn] != 0 && last.region[kExpert] == next.region[kExpert] &&
         last.region[kRow] == next.region[kRow] && columns.end() == next.region[kColumn].begin &&
         next.to - last.to == columns.size * last.strides[kColumn] * size_of(last.dtype);
}

void request_cells(const OutputTensor& tensor, const Box& box, std::byte* out,
                   std::vector<Request>& requests) {
  const Grid grid(tensor.grid.block, box.shape, tensor.bytes(box.shape));
  // In bytes, from one index of each axis to the next, or from one line of cells to the next.
  Dims strides = box.shape;
  strides[strides.size() - 2] = grid.rows;
  strides.back() = grid.line_bytes();
  strides = row_major_strides(strides);
  for (const Piece& piece : tensor.stored->pieces_in(box)) {
    requests.push_back({piece.parameter,
                        piece.region,
                        out + grid.offset(box.shape, piece.origin),
                        {piece.stride(kExpert, strides), piece.stride(kRow, strides), 1},
                        DType::kU8,
                        tensor.plane});
  }
}

// Those that could be copied, but share their scale with a tensor that gets a new one.
std::set<const StoredTensor*> drawn_into_encoding(const Source& source, const Layout& layout) {
  std::vector<const StoredTensor*> sharing;
  for (const StoredTensor& tensor : layout) {
    if (!tensor.codec) continue;
    tensor.check_codec();
    if (tensor.codec->peak_of == Codec::Peak::kFusedMatrices) sharing.push_back(&tensor);
  }
  const auto encodes = [&](size_t index) { return copied_planes(source, *sharing[index]).empty(); };
  std::set<const StoredTensor*> drawn;
  for (const std::vector<size_t>& group : fused_groups(sharing)) {
    if (std::ranges::none_of(group, encodes)) continue;
    for (const size_t index : group) {
      if (!encodes(index)) drawn.insert(sharing[index]);
    }
  }
  return drawn;
}

std::vector<OutputTensor> planes_of(const Source& source, const StoredTensor& stored,
                                    bool may_copy) {
  std::vector<OutputTensor> planes;
  if (may_copy) planes = copied_planes(source, stored);
  if (!planes.empty()) return planes;
  const Codec& codec = *stored.codec;
  if (codec.writing != Codec::Writing::kByEncoding) {
    fail("tensor {} cannot be copied, and Reloom cannot encode {}; decode it with --quant none",
         stored.name, codec.name);
  }
  while (planes.size() < codec.planes.size()) {
    planes.push_back(OutputTensor::plane_of(stored, planes.size()));
    planes.back().encodes = true;
  }
  planes.front().transposes = plain_output_tensor(source, stored, {}).transposes;
  return planes;
}

const DictatedForm* dictated_for(const OutputTensor& tensor) {
  const std::vector<DictatedForm>& forms = tensor.stored->dictated;
  return forms.empty() ? nullptr : &forms[tensor.plane == kValues ? 0 : tensor.plane];
}

// Its CRC, if it has one, is checked here: only a trainer's few scales do.
Chunk bare_bytes(const ContainerTensor& tensor) {
  const auto is_whole = [&](const Chunk& chunk) { return chunk.box.shape == tensor.shape; };
  const auto chunk = std::ranges::find_if(tensor.chunks, is_whole);
  if (chunk == tensor.chunks.end()) fail("it is sharded, so it cannot be copied");
  const auto [offset, strides, checksum] = locate_payload(*chunk, tensor.dtype);
  if (volume(tensor.shape) > 1 && strides != row_major_strides(tensor.shape)) {
    fail("it is strided, so it cannot be copied");
  }
  std::uint32_t crc = 0;
  for (int64_t done = 0; checksum && done < checksum->length; done += kMiB) {
    const int64_t size = std::min(kMiB, checksum->length - done);
    crc = crc32_join(crc, crc32_of(chunk->blob->read_string(checksum->offset + done, size)), size);
  }
  if (checksum && crc != checksum->crc) {
    fail("its bytes in {} do not match their CRC; the file is damaged", chunk->blob->name());
  }
  return {chunk->box, chunk->blob, offset, volume(tensor.shape) * size_of(tensor.dtype)};
}

// The rows that a band of a plane is a multiple of.
int64_t row_unit(const OutputTensor& tensor) {
  if (tensor.is_opaque()) return tensor.grid.block.rows;
  const int64_t rows = tensor.stored->codec->block().rows;
  return tensor.encodes ? rows : std::max(rows, tensor.grid.block.rows);
}

}  // namespace

OutputTensor OutputTensor::plane_of(const StoredTensor& stored, size_t plane,
                                    std::optional<DType> dtype) {
  const DType held = stored.dictated.empty()
                         ? dtype.value_or(stored.codec->planes[plane].dtypes.front())
                         : stored.dictated[plane].dtype;
  return {&stored, held, false, plane, stored.codec->grid(plane, stored.shape, held)};
}

std::string OutputTensor::name() const {
  if (const DictatedForm* form = dictated_for(*this)) return form->name;
  return plane == kValues ? stored->name : stored->codec->plane_name(plane, stored->name);
}

Dims OutputTensor::shape() const {
  if (const DictatedForm* form = dictated_for(*this)) return form->shape;
  if (plane == kValues) return stored->declared.value_or(stored->shape);
  // Writers differ on the axes of one scale, and a copy keeps those that it has.
  const bool as_held =
      is_opaque() ||
      (verbatim != nullptr && stored->codec->accepts(plane, verbatim->box().shape, stored->shape));
  return as_held ? verbatim->box().shape : stored->codec->plane_shape(plane, stored->shape);
}

int64_t OutputTensor::bytes(const Dims& values) const {
  if (is_opaque() && values == stored->shape) return volume(verbatim->box().shape) * size_of(dtype);
  return plane == kValues ? volume(values) * size_of(dtype) : grid.bytes(values);
}

int64_t OutputTensor::offset_of(const Box& band) const {
  if (plane != kValues) return grid.offset(stored->shape, band.origin);
  const Dims strides = row_major_strides(stored->shape);
  int64_t before = 0;
  for (size_t axis = 0; axis < strides.size(); ++axis) before += band.origin[axis] * strides[axis];
  return before * size_of(dtype);
}

bool OutputTensor::starts_cells(const Box& band) const {
  return band.origin[band.origin.size() - 2] % grid.block.rows == 0;
}

void OutputTensor::request(const Box& box, std::byte* out, std::vector<Request>& requests) const {
  if (plane != kValues) return request_cells(*this, box, out, requests);
  const Dims strides = row_major_strides(box.shape);
  const size_t earlier = requests.size();
  for (const Piece& piece : stored->pieces_in(box)) {
    Request request;
    request.parameter = piece.parameter;
    request.region = piece.region;
    request.to = out + piece.offset(strides) * size_of(dtype);
    for (const Axis axis : kAxes) request.strides[axis] = piece.stride(axis, strides);
    request.dtype = dtype;
    request.shift = stored->shift;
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
  std::optional<Format> origin;
  bool transposes = false;
  for (const Piece& piece : stored.pieces) {
    if (piece.parameter == Piece::kPadding) continue;
    const Storage& storage = source.storage(piece.parameter);
    origin = origin ? common_format(*origin, storage.origin) : storage.origin;
    transposes |= piece.transposed() != storage.transposed || storage.column_major;
  }
  const DType own = stored.shift != 0 ? DType::kF32 : origin.value_or(Format{}).dtype;
  return {&stored, dtype.value_or(own), transposes};
}

namespace {

bool resists_casting(const Source& source, const StoredTensor& stored) {
  const size_t first = stored.pieces.front().parameter;
  if (first == Piece::kPadding || !source.model()[first].keep_f32) return false;
  // Some releases and all trainers hold a router in 16 bits, and widening it would gain nothing.
  const Parameter& parameter = source.model()[first];
  return parameter.use != Use::kRouter || parameter.bias ||
         plain_output_tensor(source, stored, std::nullopt).dtype == DType::kF32;
}

}  // namespace

std::vector<OutputTensor> output_tensors(const Source& source, const Layout& layout,
                                         std::optional<DType> dtype) {
  check_layout(source.model(), layout);
  const std::set<const StoredTensor*> drawn = drawn_into_encoding(source, layout);
  std::vector<OutputTensor> tensors;
  for (const StoredTensor& stored : layout) {
    if (stored.codec) {
      std::ranges::copy(planes_of(source, stored, !drawn.contains(&stored)),
                        std::back_inserter(tensors));
      continue;
    }
    if (holds_indices(source.model(), stored)) {
      tensors.push_back(plain_output_tensor(source, stored, kSavedIndices));
      continue;
    }
    // A shift moves small values to where 16 bits cannot tell them apart.
    const bool wide = stored.shift != 0 || (dtype && resists_casting(source, stored));
    tensors.push_back(plain_output_tensor(source, stored, wide ? DType::kF32 : dtype));
  }
  return tensors;
}

std::vector<OutputTensor> loose_tensors(const Container& container) {
  std::vector<OutputTensor> tensors;
  for (const auto& entry : container) {
    const auto& [name, tensor] = entry;
    if (!tensor.long_shape.empty()) fail("tensor {} has too many axes to be copied", name);
    Piece padding{.region = {}, .origin = {0}, .along = {}};
    padding.region[kRow].size = volume(tensor.shape);
    padding.along[kRow].axis = 0;
    // Not among the initializers: g++ 12 destroys the earlier ones twice if a later one throws.
    auto bytes = in_context("tensor " + name, [&] { return bare_bytes(entry.second); });
    const auto loose = std::make_shared<LooseTensor>(LooseTensor{{.name = name,
                                                                  .shape = {volume(tensor.shape)},
                                                                  .pieces = {padding},
                                                                  .declared = tensor.shape},
                                                                 std::move(bytes)});
    tensors.push_back({.stored = &loose->stored, .dtype = tensor.dtype, .loose = loose});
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
  const bool indivisible = tensor.is_opaque() && tensor.grid.cell_bytes == 0;
  if (tensor.bytes(box.shape) <= limit || indivisible) return {box};
  const bool is_plane = tensor.plane != kValues;
  const size_t innermost = box.shape.size() - (is_plane ? 2 : 1);
  // The outermost axis on which one index is within the limit.
  Box band = box;
  size_t axis = 0;
  for (;; ++axis) {
    band.shape[axis] = 1;
    if (axis == innermost || tensor.bytes(band.shape) <= limit) break;
  }
  const int64_t unit = is_plane && axis == innermost ? row_unit(tensor) : 1;
  band.shape[axis] = std::min(unit, box.shape[axis]);
  int64_t step = std::max<int64_t>(limit / tensor.bytes(band.shape), 1) * band.shape[axis];
  // Keeps a source's blocks, gate and up pairs and cache lines whole.
  constexpr int64_t kWhole = 2 * kMxfp4Block;
  if (unit == 1 && (step > kWhole || axis + 1 == box.shape.size())) {
    step = std::max(step - step % kWhole, kWhole);
  }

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

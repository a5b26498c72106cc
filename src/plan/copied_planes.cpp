#include "plan/copied_planes.h"

#include <algorithm>
#include <numeric>

#include "codecs/fp8.h"

namespace reloom {
namespace {

// The tensor that holds the first of its values, if that is in the same codec.
const CodedTensor* first_holder(const Source& source, const StoredTensor& stored) {
  const Piece& piece = stored.pieces.front();
  if (piece.parameter == Piece::kPadding) return nullptr;
  for (const Fragment& fragment : source.fragments(piece.parameter, piece.region[kExpert].begin)) {
    if (!fragment.piece.within(piece.region)) continue;
    const CodedTensor* coded = fragment.coded;
    return coded != nullptr && coded->stored->codec->decodes_like(*stored.codec) ? coded : nullptr;
  }
  return nullptr;
}

// Writers of one format differ on whether to call its bytes u8, i8 or f8.
bool is_same_element(DType a, DType b) {
  const auto is_raw = [](DType dtype) { return dtype == DType::kU8; };
  return a == b || (size_of(a) == size_of(b) && (is_raw(a) || is_raw(b)));
}

// A config that promises powers of two lets engines read nothing but the scales' exponents.
bool has_scales_for(const CodedTensor& coded, const Codec& codec) {
  const Fp8Form* wanted = fp8_form(codec);
  const Fp8Form* held = fp8_form(coded.codec());
  return wanted == nullptr || held == nullptr || !wanted->power_of_two || held->power_of_two ||
         !is_weight_dtype(coded.planes.back().chunk->dtype());
}

bool has_cells_for(const CodedTensor& coded, const std::vector<OutputTensor>& planes) {
  const Codec& codec = *planes.front().stored->codec;
  return coded.codec().decodes_like(codec) && has_scales_for(coded, codec) &&
         std::ranges::all_of(planes, [&](const OutputTensor& plane) {
           const auto& [chunk, grid] = coded.planes[plane.plane];
           return is_same_element(chunk->dtype(), plane.dtype) &&
                  grid.cell_bytes == plane.grid.cell_bytes;
         });
}

bool has_whole_blocks(const Source& source, const Piece& piece,
                      const std::vector<OutputTensor>& planes) {
  if (piece.parameter == Piece::kPadding) return false;
  const StoredTensor& stored = *planes.front().stored;
  const Range experts = piece.region[kExpert];
  for (int64_t expert = experts.begin; expert < experts.end(); ++expert) {
    for (const Fragment& fragment : source.fragments(piece.parameter, expert)) {
      const std::optional<Piece> from = fragment.piece.within(piece.region);
      const std::optional<Piece> to = piece.within(fragment.piece.region);
      if (!from || !to) continue;
      if (fragment.coded == nullptr || !has_cells_for(*fragment.coded, planes) ||
          !lies_on_blocks(*from, fragment.coded->stored->shape, *stored.codec) ||
          !lies_on_blocks(*to, stored.shape, *stored.codec)) {
        return false;
      }
    }
  }
  return true;
}

// Their cells may be in any order and of any size.
std::vector<OutputTensor> opaque_planes(const CodedTensor& coded, const StoredTensor& stored) {
  const Block size = matrix_size(stored.shape);
  const int64_t matrices = volume(stored.shape) / (size.rows * size.columns);
  std::vector<OutputTensor> planes;
  for (const CodedTensor::BoundPlane& held : coded.planes) {
    const SourceChunk& chunk = *held.chunk;
    if (!stored.dictated.empty()) {
      const DictatedForm& form = stored.dictated[planes.size()];
      if (form.dtype != chunk.dtype() || form.shape != chunk.box().shape) return {};
    }
    const int64_t bytes = volume(chunk.box().shape) * size_of(chunk.dtype());
    const Grid grid({size.rows / std::gcd(size.rows, bytes / matrices), Block::kAll}, stored.shape,
                    bytes % matrices == 0 ? bytes : 0);
    planes.push_back({&stored, chunk.dtype(), false, planes.size(), grid, false, &chunk});
  }
  return planes;
}

}  // namespace

std::vector<OutputTensor> copied_planes(const Source& source, const StoredTensor& stored) {
  const CodedTensor* first = first_holder(source, stored);
  if (first == nullptr) return {};
  const bool twins = first->stored->shape == stored.shape && first->stored->pieces == stored.pieces;
  if (twins && stored.codec->writing != Codec::Writing::kByEncoding) {
    return opaque_planes(*first, stored);
  }
  std::vector<OutputTensor> planes;
  for (const auto& [chunk, grid] : first->planes) {
    const std::vector<DType>& dtypes = stored.codec->planes[planes.size()].dtypes;
    const bool fits = std::ranges::count(dtypes, chunk->dtype()) > 0;
    planes.push_back(
        OutputTensor::plane_of(stored, planes.size(), fits ? chunk->dtype() : dtypes.front()));
    if (twins) planes.back().verbatim = chunk;
  }
  const auto movable = [&](const Piece& piece) { return has_whole_blocks(source, piece, planes); };
  const bool copies =
      twins ? has_cells_for(*first, planes) : std::ranges::all_of(stored.pieces, movable);
  return copies ? planes : std::vector<OutputTensor>();
}

}  // namespace reloom

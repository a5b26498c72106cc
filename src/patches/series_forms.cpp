#include "patches/series_forms.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "codecs/fp8.h"
#include "containers/bytes.h"
#include "source/flat.h"

namespace reloom {
namespace {

// Two of these share a core's own cache.
constexpr int64_t kPageBytes = 256 * kKiB;

int64_t page_of_lines(int64_t line_bytes) { return kPageBytes / line_bytes * line_bytes; }

template <typename Test>
bool all_fragments(const Source& source, size_t parameter, const Test& test) {
  for (int64_t expert = 0; expert < source.model()[parameter].size[kExpert]; ++expert) {
    if (!std::ranges::all_of(source.fragments(parameter, expert), test)) return false;
  }
  return true;
}

std::string plane_form(const CodedTensor& coded, size_t plane) {
  const Codec& codec = coded.codec();
  const auto& [chunk, grid] = coded.planes[plane];
  // Writers of one format differ on what to call its bytes.
  const bool raw = chunk->dtype() == DType::kI8 || chunk->dtype() == DType::kF8E8M0;
  const Fp8Form* fp8 = fp8_form(codec);
  const auto side = [](int64_t size) { return size == Block::kAll ? "all" : std::to_string(size); };
  return fmt::format("{}{}{}{} (plane {} of {}: {} bytes of {} for {} x {})", codec.name,
                     codec.variant.empty() ? "" : " ", codec.variant,
                     fp8 != nullptr && fp8->power_of_two ? " e8m0" : "", plane + 1,
                     coded.planes.size(), grid.cell_bytes, raw ? "u8" : name_of(chunk->dtype()),
                     side(grid.block.rows), side(grid.block.columns));
}

// Several codes share a wider integer, and each takes its steps by itself.
int64_t plane_width(const CodedTensor& coded, size_t plane) {
  const DType dtype = coded.planes[plane].chunk->dtype();
  return is_weight_dtype(dtype) ? size_of(dtype) : 1;
}

bool is_lines_of_cells(const Model& model, const CodedTensor& coded, const Piece& piece) {
  const Dims& shape = coded.stored->shape;
  if (piece.parameter == Piece::kPadding || !lies_on_blocks(piece, shape, coded.codec())) {
    return false;
  }
  const Parameter& parameter = model[piece.parameter];
  const Range rows = piece.region[kRow];
  const auto fits = [&](const CodedTensor::BoundPlane& plane) {
    const int64_t side = plane.grid.block.rows;
    return plane.grid.line_bytes() <= kPageBytes && rows.begin % side == 0 &&
           (rows.end() % side == 0 || rows.end() == parameter.size[kRow]);
  };
  return piece.region[kColumn].size == parameter.size[kColumn] &&
         parameter.size[kColumn] == shape.back() && std::ranges::all_of(coded.planes, fits);
}

// The same for tensors that hold the same values in the same places, whatever their names.
std::uint32_t digest_of_pieces(const Model& model, const StoredTensor& tensor) {
  std::string text = to_string(tensor.shape);
  for (const Piece& piece : tensor.pieces) {
    if (piece.parameter != Piece::kPadding) text += model[piece.parameter].name;
    text += to_string(piece.origin);
    for (const Axis axis : kAxes) {
      text += to_string(Dims{piece.region[axis].begin, piece.region[axis].size,
                             piece.along[axis].axis, piece.along[axis].step});
    }
  }
  return crc32_of(text);
}

// The series of this kind and plane that the source has where `series` begins, and its tensor.
std::optional<std::pair<Series, const CodedTensor*>> own_series(const Source& source,
                                                                size_t parameter,
                                                                const Series& series) {
  const Model& model = source.model();
  if (series.expert >= model[parameter].size[kExpert]) return std::nullopt;
  const auto plane = static_cast<size_t>(series.plane);
  const bool cells = series.kind == Series::Kind::kCells && has_own_cells(source, parameter);
  std::optional<std::pair<Series, const CodedTensor*>> found;
  for (const Fragment& fragment : source.fragments(parameter, series.expert)) {
    const CodedTensor* coded = fragment.coded;
    if (coded == nullptr || plane >= coded->planes.size()) return std::nullopt;
    found = {
        cells ? cells_series(model[parameter], *coded, plane) : plane_series(model, *coded, plane),
        coded};
    if (found->first == series) break;
  }
  return found;
}

}  // namespace

bool holds_codec(const Source& source) {
  return std::ranges::any_of(source.layout(),
                             [](const StoredTensor& each) { return each.codec != nullptr; });
}

bool is_quantized(const Source& source, size_t parameter) {
  return source.storage(parameter).origin.codec ||
         !all_fragments(source, parameter,
                        [](const Fragment& each) { return each.coded == nullptr; });
}

bool is_all_coded(const Source& source, size_t parameter) {
  return source.storage(parameter).origin.codec &&
         all_fragments(source, parameter,
                       [](const Fragment& each) { return each.coded != nullptr; });
}

std::vector<const CodedTensor*> coded_tensors(const Source& source, size_t parameter) {
  std::vector<const CodedTensor*> all;
  all_fragments(source, parameter, [&](const Fragment& fragment) {
    if (fragment.coded != nullptr && std::ranges::count(all, fragment.coded) == 0) {
      all.push_back(fragment.coded);
    }
    return true;
  });
  return all;
}

bool has_own_cells(const Source& source, size_t parameter) {
  if (!is_all_coded(source, parameter)) return false;
  const std::vector<const CodedTensor*> all = coded_tensors(source, parameter);
  return std::ranges::all_of(all, [&](const CodedTensor* coded) {
    const auto has_lines = [&](const Piece& piece) {
      return is_lines_of_cells(source.model(), *coded, piece);
    };
    for (size_t plane = 0; plane < coded->planes.size(); ++plane) {
      if (plane_form(*coded, plane) != plane_form(*all.front(), plane)) return false;
    }
    // The others' cells may be in any order.
    return coded->codec().writing == Codec::Writing::kByEncoding &&
           std::ranges::all_of(coded->stored->pieces, has_lines);
  });
}

Series values_series(const Source& source, size_t parameter) {
  const Parameter& own = source.model()[parameter];
  const DType dtype = reading_dtype(source, parameter);
  const int64_t line_bytes = own.size[kColumn] * size_of(dtype);
  return {.name = own.name,
          .shape = to_string(own.shape),
          .form = std::string(name_of(dtype)),
          .width = size_of(dtype),
          .bytes = own.values() * size_of(dtype),
          .page = line_bytes > kPageBytes ? kPageBytes : page_of_lines(line_bytes),
          .mtp = own.is_mtp()};
}

Series cells_series(const Parameter& parameter, const CodedTensor& coded, size_t plane) {
  const Grid& grid = coded.planes[plane].grid;
  const int64_t lines = parameter.size[kExpert] * ceil_div(parameter.size[kRow], grid.block.rows);
  return {.kind = Series::Kind::kCells,
          .name = parameter.name,
          .shape = to_string(parameter.shape),
          .form = plane_form(coded, plane),
          .plane = static_cast<int64_t>(plane),
          .width = plane_width(coded, plane),
          .bytes = lines * grid.line_bytes(),
          .page = page_of_lines(grid.line_bytes()),
          .mtp = parameter.is_mtp()};
}

Series plane_series(const Model& model, const CodedTensor& coded, size_t plane) {
  const StoredTensor& tensor = *coded.stored;
  const Piece& first = *std::ranges::min_element(
      tensor.pieces, {}, [](const Piece& piece) { return piece.parameter == Piece::kPadding; });
  const Parameter& parameter = model[first.parameter];
  const SourceChunk& chunk = *coded.planes[plane].chunk;
  return {
      .kind = Series::Kind::kPlane,
      .name = parameter.name,
      .shape = to_string(parameter.shape),
      .form = fmt::format("{} in a tensor {} with the arrangement {:08x}", plane_form(coded, plane),
                          to_string(tensor.shape), digest_of_pieces(model, tensor)),
      .expert = first.region[kExpert].begin,
      .plane = static_cast<int64_t>(plane),
      .width = plane_width(coded, plane),
      .bytes = volume(chunk.box().shape) * size_of(chunk.dtype()),
      .page = kPageBytes,
      .mtp = parameter.is_mtp()};
}

const CodedTensor* find_coded(const Source& source, size_t parameter, const Series& series) {
  const auto own = own_series(source, parameter, series);
  return own && own->first == series ? own->second : nullptr;
}

std::string describe_holding(const Source& source, size_t parameter, const Series& series) {
  const auto own = own_series(source, parameter, series);
  return own ? own->first.form : std::string(source.storage(parameter).origin.name());
}

}  // namespace reloom

#include "verify/cell_faults.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <tuple>

#include "verify/causes.h"
#include "verify/ladders.h"
#include "verify/misreading.h"

namespace reloom {
namespace {

constexpr int64_t kWordBytes = 4;

template <typename Change>
Undo on_words(Change change) {
  return [change](std::span<std::byte> cells, DType /*dtype*/) {
    for (size_t at = 0; at < cells.size(); at += kWordBytes) {
      const size_t size = std::min<size_t>(kWordBytes, cells.size() - at);
      std::uint32_t word = 0;
      std::memcpy(&word, &cells[at], size);
      word = change(word);
      std::memcpy(&cells[at], &word, size);
    }
  };
}

// Each code of a word becomes change(word's codes, its place).
template <typename Change>
Undo on_codes(unsigned bits, Change change) {
  return on_words([bits, change](std::uint32_t word) {
    const std::uint32_t mask = (1U << bits) - 1;
    const auto code = [&](size_t place) { return word >> (bits * place) & mask; };
    std::uint32_t changed = 0;
    for (size_t place = 0; place < 32 / bits; ++place) {
      changed |= (change(code, place) & mask) << (bits * place);
    }
    return changed;
  });
}

Undo adding(unsigned bits, std::uint32_t amount) {
  return on_codes(bits, [amount](const auto& code, size_t place) { return code(place) + amount; });
}

void invert_scales(std::span<std::byte> cells, DType dtype) {
  for (int64_t index = 0; index < std::ssize(cells) / size_of(dtype); ++index) {
    const float inverse = 1 / scale_at(cells.data(), dtype, index);
    std::ignore =
        convert_lines({Encoding::kF32, {{reinterpret_cast<const std::byte*>(&inverse)}}, {}, 1, 1},
                      dtype, {{cells.data() + index * size_of(dtype)}});
  }
}

bool is_called(const Codec& codec, size_t plane, std::string_view word) {
  return codec.plane_name(plane, "").find(word) != std::string::npos;
}

class UndoneBlob final : public Blob {
 public:
  UndoneBlob(const SourceChunk& plane, Undo undo)
      : Blob(plane.blob().name(), volume(plane.box().shape) * size_of(plane.dtype())),
        plane_(plane),
        undo_(std::move(undo)) {}

 private:
  void read_checked(int64_t offset, std::span<std::byte> out) const override {
    const int64_t begin = offset - offset % kWordBytes;
    const int64_t end = std::min(round_up(offset + std::ssize(out), kWordBytes), size());
    std::vector<std::byte> words(static_cast<size_t>(end - begin));
    plane_.blob().read(plane_.payload().offset + begin, words);
    undo_(words, plane_.dtype());
    std::copy_n(words.begin() + (offset - begin), out.size(), out.begin());
  }

  const SourceChunk& plane_;
  Undo undo_;
};

}  // namespace

Undo reordering(unsigned bits, std::span<const std::uint8_t> places) {
  return on_codes(bits, [places](const auto& code, size_t place) {
    return code(place - place % places.size() + places[place % places.size()]);
  });
}

std::set<const CodedTensor*> coded_tensors(const Source& source) {
  std::set<const CodedTensor*> all;
  for (size_t index = 0; const Parameter& parameter : source.model().parameters()) {
    for (int64_t expert = 0; expert < parameter.size[kExpert]; ++expert) {
      for (const Fragment& fragment : source.fragments(index, expert)) all.insert(fragment.coded);
    }
    ++index;
  }
  all.erase(nullptr);
  return all;
}

std::vector<size_t> scale_planes(const CodedTensor& coded) {
  std::vector<size_t> planes;
  for (size_t plane = 1; plane < coded.planes.size(); ++plane) {
    const DType dtype = coded.planes[plane].chunk->dtype();
    if ((is_weight_dtype(dtype) || dtype == DType::kF8E4M3) &&
        (is_called(coded.codec(), plane, "scale") || is_called(coded.codec(), plane, "absmax"))) {
      planes.push_back(plane);
    }
  }
  return planes;
}

float scale_at(const std::byte* cells, DType dtype, int64_t index) {
  const std::byte* cell = cells + index * size_of(dtype);
  float scale = 0;
  if (is_weight_dtype(dtype)) {
    std::ignore = convert_lines({plain_encoding(dtype), {{cell}}, {}, 1, 1}, DType::kF32,
                                {{reinterpret_cast<std::byte*>(&scale)}});
    return scale;
  }
  const int code = std::to_integer<int>(*cell) & 0x7F;
  if (code == 0x7F) return std::numeric_limits<float>::quiet_NaN();
  scale = std::ldexp(static_cast<float>(code < 8 ? 2 * code : 8 + code % 8), code / 8 - 10);
  return std::to_integer<int>(*cell) == code ? scale : -scale;
}

std::vector<CellFault> known_cell_faults(const CodedTensor& coded) {
  const Codec& codec = coded.codec();
  std::vector<CellFault> faults;
  for (const size_t plane : scale_planes(coded)) {
    if (!is_weight_dtype(coded.planes[plane].chunk->dtype())) continue;
    faults.push_back({cause::kScaleInverted,
                      codec.precision == "nvfp4"
                          ? "holds the reciprocal of the global scale: compressed-tensors divides "
                            "by it, and ModelOpt multiplies"
                          : "holds the reciprocals of the scales",
                      {{plane, invert_scales}}});
  }
  const Ladder* ladder = ladder_of(codec);
  if (ladder == nullptr || 32 % ladder->bits != 0) return faults;
  const auto bits = static_cast<unsigned>(ladder->bits);
  std::optional<size_t> zeros;
  for (size_t plane = 1; plane < codec.planes.size(); ++plane) {
    if (is_called(codec, plane, "zero") && !is_weight_dtype(coded.planes[plane].chunk->dtype())) {
      zeros = plane;
    }
  }
  const auto add = [&](std::string_view cause, std::string_view detail, const Undo& undo) {
    faults.push_back({cause, std::string(detail), {{0, undo}}});
    if (!zeros) return;
    faults.push_back(
        {cause, fmt::format("{}, as do its zero points", detail), {{0, undo}, {*zeros, undo}}});
    faults.push_back({cause, std::string(detail), {{*zeros, undo}}});
  };
  for (const WordOrder& order : word_orders()) {
    const bool is_packed_in_words = bits == 4 || size_of(coded.planes[0].chunk->dtype()) == 4;
    if (!is_packed_in_words || order.places.size() * bits > 32) continue;
    add(order.cause, fmt::format("has {}", order.detail), reordering(bits, order.places));
  }
  if (!ladder->is_integer) return faults;
  add(cause::kPackingOrder, "has signed codes for offset ones, or the reverse",
      adding(bits, 1U << (bits - 1)));
  if (zeros) {
    faults.push_back({cause::kZeroPoint, "is 1 too low throughout", {{*zeros, adding(bits, 1)}}});
    faults.push_back(
        {cause::kZeroPoint, "is 1 too high throughout", {{*zeros, adding(bits, ~0U)}}});
  }
  return faults;
}

Block CodedCorner::size_for(const MatrixAt& matrix) {
  constexpr int64_t kCornerColumns = 256;
  constexpr int64_t kCornerValues = 2048;
  const int64_t columns = std::min(matrix.size(kColumn), kCornerColumns);
  return {std::min(matrix.size(kRow), kCornerValues / columns), columns};
}

std::optional<CodedCorner> CodedCorner::of(const MatrixAt& matrix) {
  const Fragment* fragment = matrix.coded();
  if (fragment == nullptr || fragment->coded->codec().fused) return std::nullopt;
  const Piece& piece = fragment->piece;
  const Block size = size_for(matrix);
  const auto last = static_cast<int>(piece.origin.size()) - 1;
  if (piece.along[kRow].axis != last - 1 || piece.along[kColumn] != Along{last} ||
      piece.origin.back() != 0 || piece.region[kRow].size < size.rows ||
      piece.region[kColumn].size < size.columns) {
    return std::nullopt;
  }
  return CodedCorner(*fragment, size);
}

CodedCorner::CodedCorner(const Fragment& fragment, Block size) : fragment_(&fragment), size_(size) {
  const Piece& piece = fragment.piece;
  const Range rows{piece.origin[piece.origin.size() - 2],
                   (size.rows - 1) * piece.along[kRow].step + 1};
  CellReader reader(nullptr);
  window_ =
      reader.read(coded(), matrix_at(coded().stored->shape, piece.origin), rows, {0, size.columns});
  for (size_t plane = 0; plane < coded().planes.size(); ++plane) {
    const Cells& cells = window_.planes[plane];
    cells_.emplace_back(cells.first, cells.row(rows.size - 1) + cells.stride);
  }
}

std::string CodedCorner::plane_name(size_t plane) const {
  return coded().planes[plane].chunk->tensor_name();
}

std::vector<float> CodedCorner::decode(const std::map<size_t, Undo>& undos) const {
  std::vector<std::vector<std::byte>> cells = cells_;
  Window window = window_;
  for (size_t plane = 0; plane < cells.size(); ++plane) {
    window.planes[plane].first = cells[plane].data();
  }
  for (const auto& [plane, undo] : undos) undo(cells[plane], window.planes[plane].dtype);
  // Whole blocks may be wider, so each row writes over the rest of the one before.
  std::vector<float> values(static_cast<size_t>(size_.rows * size_.columns + window.columns.size));
  for (int64_t row = 0; row < size_.rows; ++row) {
    coded().codec().decode(window.some_rows(row * fragment_->piece.along[kRow].step, 1),
                           {{reinterpret_cast<std::byte*>(values.data() + row * size_.columns)}});
  }
  values.resize(static_cast<size_t>(size_.rows * size_.columns));
  return values;
}

std::optional<size_t> CodedCorner::unit_scales() const {
  for (const size_t plane : scale_planes(coded())) {
    const DType dtype = window_.planes[plane].dtype;
    int64_t left = std::ssize(cells_[plane]) / size_of(dtype);
    while (left > 0 && scale_at(cells_[plane].data(), dtype, left - 1) == 1) --left;
    if (left == 0) return plane;
  }
  return std::nullopt;
}

std::shared_ptr<const Source> with_cells_undone(const Source& source,
                                                const std::map<std::string, Undo>& undos) {
  Container container = source.container();
  for (const CodedTensor* coded : coded_tensors(source)) {
    for (const auto& [chunk, grid] : coded->planes) {
      const auto undo = undos.find(chunk->tensor_name());
      if (undo == undos.end()) continue;
      ContainerTensor& tensor = container.at(undo->first);
      const BlobPtr blob = std::make_shared<UndoneBlob>(*chunk, undo->second);
      tensor.chunks = {{Box::whole(tensor.shape), blob, 0, blob->size()}};
    }
  }
  return std::make_shared<Source>(source.shared_model(), source.layout(), std::move(container),
                                  true);
}

}  // namespace reloom

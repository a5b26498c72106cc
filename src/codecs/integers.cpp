#include "codecs/integers.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <tuple>
#include <utility>

#include "kernels/integers.h"

namespace reloom {
namespace {

constexpr size_t kCodes = 0;
constexpr size_t kScales = 1;
constexpr size_t kZeros = 2;
constexpr int kWordBits = 32;

bool is_per_matrix(const IntegerForm& form) { return form.block == kWholeMatrix; }
bool packs_zeros(const IntegerForm& form) { return form.packed && !is_per_matrix(form); }

CodecTraits integer_traits(const IntegerForm& form) {
  const int64_t in_word = kWordBits / form.bits;
  // Any column may need any of a row's scales.
  const Block block = form.reordered ? IntegerForm::kChannel : form.block;
  std::vector<Plane> planes = {{{DType::kI8}, {1, 1}}, {form.scales, block}};
  if (form.packed) planes.front() = {{DType::kI32}, {1, in_word}};
  if (form.asymmetric && packs_zeros(form)) {
    planes.push_back(
        {.dtypes = {DType::kI32}, .block = {in_word, block.columns}, .packs_rows = true});
  } else if (form.asymmetric) {
    planes.push_back({{DType::kI8}, block});
  }
  if (form.packed) planes.push_back({{DType::kI64, DType::kI32}, kWholeMatrix});
  if (form.reordered) planes.push_back({{DType::kI32}, kWholeMatrix});
  // The one needs calibration data, and the other more of a matrix than its largest magnitude.
  const bool encodes = !form.reordered && !(form.asymmetric && is_per_matrix(form));
  const std::string name = fmt::format("int{}", form.bits);
  return {.name = name,
          .precision = name,
          .label = fmt::format("INT{} weights", form.bits),
          .variant = fmt::format("{}{}{}", form.packed ? "packed" : "bytes",
                                 form.asymmetric ? ", asymmetric" : "",
                                 form.reordered ? fmt::format(", any {}", form.block.columns) : ""),
          .planes = std::move(planes),
          .writing = encodes ? Codec::Writing::kByEncoding : Codec::Writing::kByCopying,
          .peak_of = encodes && is_per_matrix(form) ? Codec::Peak::kMatrix : Codec::Peak::kNone,
          .ragged = form.block.columns == Block::kAll,
          .sums_loss = true,
          .compensated = form.compensated};
}

int64_t read_index(const std::byte* cells, DType dtype, int64_t at) {
  std::int32_t narrow = 0;
  int64_t wide = 0;
  if (dtype == DType::kI32) {
    std::memcpy(&narrow, cells + at * 4, sizeof narrow);
    return narrow;
  }
  std::memcpy(&wide, cells + at * 8, sizeof wide);
  return wide;
}

void write_index(std::byte* cells, DType dtype, int64_t at, int64_t value) {
  // Little-endian, as all else.
  std::memcpy(cells + at * size_of(dtype), &value, static_cast<size_t>(size_of(dtype)));
}

// One row of a window, as the kernels take it.
struct IntegerRow {
  // Grows it, and keeps what a thread has for its next window.
  static IntegerRow& with_room(int64_t columns, int64_t groups) {
    thread_local IntegerRow row;
    // A packed row is whole words.
    const auto padded = static_cast<size_t>(columns + kWordBits);
    if (row.values.size() < padded) {
      row.values.resize(padded);
      row.codes.resize(padded);
    }
    row.scales.resize(static_cast<size_t>(groups));
    row.zeros.assign(row.scales.size(), 0);
    return row;
  }

  [[nodiscard]] GroupScales groups() { return {scales.data(), zeros.data()}; }

  std::vector<float> values;
  std::vector<std::byte> codes;
  std::vector<float> scales;
  std::vector<float> zeros;
};

void convert_run(const void* from, DType dtype, int64_t count, void* out, DType to) {
  std::ignore =
      convert_lines({plain_encoding(dtype), {{static_cast<const std::byte*>(from)}}, {}, 1, count},
                    to, {{static_cast<std::byte*>(out)}});
}

class Integers final : public Codec {
 public:
  Integers(const IntegerForm& form, Naming naming)
      : Codec(integer_traits(form), std::move(naming)), form_(form) {}

  [[nodiscard]] const IntegerForm& form() const { return form_; }

  void decode(const Window& window, const Lines<std::byte>& out) const override {
    if (form_.reordered) return decode_reordered(window, out);
    const IntegerRule rule = rule_for(window);
    IntegerRow& row = IntegerRow::with_room(window.columns.size, window.columns.size / rule.group);
    for (int64_t index = 0; index < window.rows.size; ++index) {
      read_scales(window, index, row);
      decode_integers(read_codes(window, index, row), rule, row.groups(), out.line(index));
    }
  }

  bool encode(const SourceLines& in, const Scaling& scaling, const Window& window,
              Loss* loss) const override {
    if (writing != Writing::kByEncoding) return Codec::encode(in, scaling, window, loss);
    require_encodable(in, 1);
    const bool fresh = scaling.given == Scaling::Given::kNone;
    const bool given = scaling.given == Scaling::Given::kAll || is_per_matrix(form_);
    const IntegerRule rule = rule_for(window);
    const ScaleSearch search(rule, window.planes[kScales].dtype, form_.asymmetric, form_.search);
    if (fresh && !write_matrix_cells(window, search, scaling.peak)) return false;
    IntegerRow& row = IntegerRow::with_room(in.length, in.length / rule.group);
    const std::span<const float> values(row.values.data(), static_cast<size_t>(in.length));
    Loss unwanted;
    for (int64_t index = 0; index < in.count; ++index) {
      std::ignore = convert_lines(in.some_lines(index, 1), DType::kF32,
                                  {{reinterpret_cast<std::byte*>(row.values.data())}});
      if (given) {
        read_scales(window, index, row);
        if (!std::ranges::all_of(row.scales, [](float x) { return std::isfinite(x); }))
          return false;
      } else {
        if (!choose_integer_scales(values, rule, search, row.groups())) return false;
        write_scales(window, index, row);
      }
      if (!write_codes(values, rule, window.planes[kCodes].row(index), row,
                       loss != nullptr ? *loss : unwanted)) {
        return false;
      }
    }
    return true;
  }

  [[nodiscard]] float capacity(const Window& window) const override {
    float scale = 0;
    convert_run(window.planes[kScales].first, window.planes[kScales].dtype, 1, &scale, DType::kF32);
    return std::abs(scale) * (0.5F - IntegerRule{form_.bits}.lowest());
  }

  [[nodiscard]] Dims plane_shape(size_t plane, const Dims& values) const override {
    Dims shape = Codec::plane_shape(plane, values);
    if (plane == kCodes) return shape;
    if (planes[plane].block != kWholeMatrix) {
      if (form_.reordered) shape.back() = ceil_div(values.back(), form_.block.columns);
      return shape;
    }
    int64_t length = 1;
    if (form_.packed && plane == shape_plane()) length = 2;
    if (form_.reordered && plane == planes.size() - 1) length = values.back();
    Dims flat;
    for (size_t axis = 0; axis + 2 < values.size(); ++axis) flat.push_back(values[axis]);
    flat.push_back(length);
    return flat;
  }

  // Early releases of compressed-tensors gave a matrix's one scale no axis.
  [[nodiscard]] bool accepts(size_t plane, const Dims& shape, const Dims& values) const override {
    const Dims written = plane_shape(plane, values);
    return shape == written || (written == Dims{1} && volume(shape) == 1);
  }

  [[nodiscard]] Dims values_shape(std::span<const HeldPlane> held) const override {
    Dims values = Codec::values_shape(held);
    if (!form_.packed || values.size() != 2 || held[shape_plane()].shape != Dims{2}) return values;
    // A row's last word may be padded.
    const int64_t columns = stated_size(held).columns;
    if (columns <= values.back() && columns > values.back() - codes_in_cell())
      values.back() = columns;
    return values;
  }

  [[nodiscard]] CodecPtr bound_to(const Dims& values,
                                  std::span<const HeldPlane> held) const override {
    if (!form_.packed || values.size() != 2) return nullptr;
    if (const Block stated = stated_size(held); stated != matrix_size(values)) {
      fail("tensor {} gives the shape [{}, {}], but the config and the codes of {} imply {}",
           held[shape_plane()].name, stated.rows, stated.columns, name, to_string(values));
    }
    return nullptr;
  }

 private:
  [[nodiscard]] int64_t codes_in_cell() const { return planes[kCodes].block.columns; }
  [[nodiscard]] size_t shape_plane() const { return form_.asymmetric ? kZeros + 1 : kZeros; }

  [[nodiscard]] IntegerRule rule_for(const Window& window) const {
    return {form_.bits, form_.packed, std::min(form_.block.columns, window.columns.size)};
  }

  [[nodiscard]] Block stated_size(std::span<const HeldPlane> held) const {
    const HeldPlane& plane = held[shape_plane()];
    if (plane.shape != Dims{2}) {
      fail("tensor {} has shape {}, and not that of a matrix's two sizes", plane.name,
           to_string(plane.shape));
    }
    const std::string bytes = plane.bytes();
    const auto* cells = reinterpret_cast<const std::byte*>(bytes.data());
    return {read_index(cells, plane.dtype, 0), read_index(cells, plane.dtype, 1)};
  }

  [[nodiscard]] bool write_matrix_cells(const Window& window, const ScaleSearch& search,
                                        float peak) const {
    if (form_.packed) {
      const Cells& cells = window.planes[shape_plane()];
      write_index(cells.first, cells.dtype, 0, window.matrix.rows);
      write_index(cells.first, cells.dtype, 1, window.matrix.columns);
    }
    if (!is_per_matrix(form_)) return true;
    const float scale = search.scale(0, 0, peak);
    convert_run(&scale, DType::kF32, 1, window.planes[kScales].first, window.planes[kScales].dtype);
    return scale <= search.most;
  }

  // Where a row's zero point lies in its word.
  [[nodiscard]] int zero_shift(const Window& window, int64_t index) const {
    const int64_t place = window.planes[kZeros].skipped_rows + index;
    return static_cast<int>(place * form_.bits % kWordBits);
  }

  void read_scales(const Window& window, int64_t index, IntegerRow& row) const {
    const Cells& scales = window.planes[kScales];
    convert_run(scales.row(index), scales.dtype, std::ssize(row.scales), row.scales.data(),
                DType::kF32);
    if (!form_.asymmetric) return;
    const std::byte* cell = window.planes[kZeros].row(index);
    if (!packs_zeros(form_)) {
      for (float& zero : row.zeros) zero = static_cast<std::int8_t>(*cell++);
      return;
    }
    const int shift = zero_shift(window, index);
    const int bias = 1 << (form_.bits - 1);
    for (float& zero : row.zeros) {
      const int bits = std::to_integer<int>(cell[shift / 8] >> (shift % 8)) & (2 * bias - 1);
      zero = static_cast<float>(bits - bias);
      cell += kWordBits / 8;
    }
  }

  void write_scales(const Window& window, int64_t index, const IntegerRow& row) const {
    const Cells& scales = window.planes[kScales];
    convert_run(row.scales.data(), DType::kF32, std::ssize(row.scales), scales.row(index),
                scales.dtype);
    if (!form_.asymmetric) return;
    std::byte* cell = window.planes[kZeros].row(index);
    if (!packs_zeros(form_)) {
      for (const float zero : row.zeros) *cell++ = static_cast<std::byte>(static_cast<int>(zero));
      return;
    }
    // A word's first row clears it, which pads a matrix's last.
    const int shift = zero_shift(window, index);
    for (const float zero : row.zeros) {
      std::uint32_t word = 0;
      if (shift > 0) std::memcpy(&word, cell, sizeof word);
      word |= static_cast<std::uint32_t>(static_cast<int>(zero) + (1 << (form_.bits - 1))) << shift;
      std::memcpy(cell, &word, sizeof word);
      cell += sizeof word;
    }
  }

  [[nodiscard]] bool has_nibbles() const { return form_.packed && form_.bits == 4; }

  [[nodiscard]] std::span<const std::byte> read_codes(const Window& window, int64_t index,
                                                      IntegerRow& row) const {
    const std::byte* stored = window.planes[kCodes].row(index);
    const auto count = static_cast<size_t>(window.columns.size);
    if (!has_nibbles()) return {stored, count};
    unpack_nibbles({stored, (count + 1) / 2}, row.codes.data());
    return {row.codes.data(), count};
  }

  [[nodiscard]] bool write_codes(std::span<const float> values, const IntegerRule& rule,
                                 std::byte* out, IntegerRow& row, Loss& loss) const {
    std::byte* codes = has_nibbles() ? row.codes.data() : out;
    if (!encode_integers(values, rule, row.groups(), codes, loss)) return false;
    const int64_t padded = ceil_div(std::ssize(values), codes_in_cell()) * codes_in_cell();
    std::fill(codes + values.size(), codes + padded, std::byte{0});
    if (has_nibbles()) pack_nibbles(codes, {out, static_cast<size_t>(padded / 2)});
    return true;
  }

  // The group of each of the window's columns.
  [[nodiscard]] std::vector<int64_t> groups_of(const Window& window, int64_t groups) const {
    const std::byte* cells = window.planes[planes.size() - 1].first;
    // Until GPTQ has run, each is -1, which leaves the columns in order.
    bool in_order = false;
    for (int64_t column = 0; column < window.matrix.columns; ++column) {
      const int64_t group = read_index(cells, DType::kI32, column);
      if (group < -1 || group >= groups) {
        fail("a weight_g_idx puts column {} in group {}, of {}", column, group, groups);
      }
      in_order |= group == -1;
    }
    std::vector<int64_t> found;
    for (int64_t column = window.columns.begin; column < window.columns.end(); ++column) {
      found.push_back(in_order ? column / form_.block.columns
                               : read_index(cells, DType::kI32, column));
    }
    return found;
  }

  void decode_reordered(const Window& window, const Lines<std::byte>& out) const {
    const int64_t count = ceil_div(window.matrix.columns, form_.block.columns);
    const std::vector<int64_t> groups = groups_of(window, count);
    IntegerRow& row = IntegerRow::with_room(window.columns.size, count);
    float one = 1;
    float zero = 0;
    for (int64_t index = 0; index < window.rows.size; ++index) {
      read_scales(window, index, row);
      decode_integers(read_codes(window, index, row),
                      {form_.bits, form_.packed, window.columns.size}, {&one, &zero},
                      reinterpret_cast<std::byte*>(row.values.data()));
      for (size_t at = 0; at < groups.size(); ++at) {
        row.values[at] = (row.values[at] - row.zeros[groups[at]]) * row.scales[groups[at]];
      }
      std::memcpy(out.line(index), row.values.data(), groups.size() * sizeof(float));
    }
  }

  IntegerForm form_;
};

}  // namespace

CodecPtr integer_codec(const IntegerForm& form, Naming naming) {
  return std::make_shared<Integers>(form, std::move(naming));
}

const IntegerForm* integer_form(const Codec& codec) {
  const auto* own = dynamic_cast<const Integers*>(&codec);
  return own != nullptr ? &own->form() : nullptr;
}

}  // namespace reloom

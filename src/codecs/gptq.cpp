#include "codecs/gptq.h"

#include <algorithm>
#include <cstring>
#include <string>
#include <tuple>
#include <utility>

#include "kernels/unpack.h"

namespace reloom {
namespace {

using Packing = GptqForm::Packing;

constexpr int kWordBits = 32;

// The codes in the least run of whole words.
int64_t codes_in_cell(int bits) { return bits == 3 ? kWordBits : kWordBits / bits; }

// A cell of scales or zero points holds all of a row's where any column may need any, and where
// zero points span words.
bool has_whole_rows(const GptqForm& form) { return form.indexed || form.sizes.bits == 3; }

CodecTraits traits_of(const GptqForm& form) {
  const bool awq = form.packing == Packing::kAwq;
  const int64_t packed = codes_in_cell(form.sizes.bits);
  const int64_t width = has_whole_rows(form) ? Block::kAll : form.sizes.group;
  std::vector<Plane> planes = {{{DType::kI32}, awq ? Block{packed, 1} : Block{1, packed}, true},
                               {{DType::kF16, DType::kBF16, DType::kF32}, {1, width}, true},
                               {{DType::kI32}, {packed, width}, true}};
  if (form.indexed) planes.push_back({{DType::kI32}, {Block::kAll, 1}});
  return {.name = awq ? "awq" : "gptq",
          .precision = fmt::format("int{}", form.sizes.bits),
          .label = awq ? "AWQ weights" : "GPTQ weights",
          .variant = fmt::format("{} {}", static_cast<int>(form.packing), form.sizes.group),
          .planes = std::move(planes),
          .writing = Codec::Writing::kByCopying,
          .compensated = !awq};
}

Naming naming_of(const GptqForm& form) {
  Naming naming{
      form.packing == Packing::kAwq ? "awq" : "gptq", {"qweight", "scales", "qzeros"}, "weight"};
  if (form.indexed) naming.suffixes.emplace_back("g_idx");
  return naming;
}

class Gptq final : public Codec {
 public:
  explicit Gptq(const GptqForm& form) : Codec(traits_of(form), naming_of(form)), form_(form) {
    for (const GptqForm::Sizes& sizes : form.overrides) {
      others_.push_back(with(form.packing, sizes));
    }
  }

  [[nodiscard]] const GptqForm& form() const { return form_; }

  void decode(const Window& window, const Lines<std::byte>& out) const override {
    const auto [bits, width] = form_.sizes;
    const bool whole_rows = has_whole_rows(form_);
    const int64_t groups =
        ceil_div(whole_rows ? window.matrix.columns : window.columns.size, width);
    std::vector<float> floats(static_cast<size_t>(2 * groups));
    float* zeros = floats.data() + groups;
    GroupedRow part{.bits = bits,
                    .count = window.columns.size,
                    .scales = floats.data(),
                    .zeros = zeros,
                    .groups = groups,
                    .indices = form_.indexed ? window.planes[kGroups].first : nullptr,
                    .width = width,
                    .lead = whole_rows ? window.columns.begin : 0};
    // Kernels that know the columns to be in order ignore the indices, so some files have zeros.
    if (form_.indexed && part.count > width &&
        std::memcmp(part.indices, part.indices + 4, static_cast<size_t>(width * 4)) == 0) {
      fail("its g_idx puts more than {} columns in one group", width);
    }
    const Cells& scales = window.planes[kScales];
    for (int64_t row = 0; row < window.rows.size; ++row) {
      const int bit = bit_of_row(window.rows.begin + row);
      std::ignore =
          convert_lines({plain_encoding(scales.dtype), {{scales.row(row)}}, {}, 1, groups},
                        DType::kF32, {{reinterpret_cast<std::byte*>(floats.data())}});
      unpack_zeros(window.planes[kZeros].row(row), bit, {zeros, static_cast<size_t>(groups)});
      part.codes = window.planes[kCodes].row(row);
      if (form_.packing == Packing::kAwq) part.shift = bit;
      if (!decode_grouped(part, out.line(row))) {
        fail("its g_idx names a group that is not among the {} that it has scales for", groups);
      }
    }
  }

  [[nodiscard]] Dims plane_shape(size_t plane, const Dims& values) const override {
    const auto [rows, columns] = matrix_size(values);
    const auto words = [&](int64_t codes) {
      return round_up(codes, codes_in_cell(form_.sizes.bits)) * form_.sizes.bits / kWordBits;
    };
    Dims shape(std::span(values.begin(), values.size() - 2));
    if (plane == kGroups) {
      shape.push_back(columns);
    } else if (plane == kCodes) {
      const bool awq = form_.packing == Packing::kAwq;
      shape.push_back(awq ? columns : words(columns));
      shape.push_back(awq ? words(rows) : rows);
    } else {
      shape.push_back(ceil_div(columns, form_.sizes.group));
      shape.push_back(plane == kZeros ? words(rows) : rows);
    }
    return shape;
  }

  [[nodiscard]] Dims values_shape(std::span<const HeldPlane> held) const override {
    std::vector<Dims> shapes;
    for (const Gptq* each : choices()) {
      const std::optional<Dims> shape = each->implied_shape(held);
      if (shape && std::ranges::count(shapes, *shape) == 0) shapes.push_back(*shape);
    }
    if (shapes.size() == 1) return shapes.front();
    fail("tensor {} has shape {}, which with its other planes is {} matrix in the config's {}",
         held.front().name, to_string(held.front().shape), shapes.empty() ? "no" : "more than one",
         name);
  }

  [[nodiscard]] CodecPtr bound_to(const Dims& values,
                                  std::span<const HeldPlane> held) const override {
    const Gptq* found = suits(values, held) ? this : nullptr;
    CodecPtr bound;
    for (const auto& other : others_) {
      if (!other->suits(values, held)) continue;
      if (found == nullptr) {
        found = other.get();
        bound = other;
      } else if (!found->groups_like(*other, values)) {
        fail("the planes of tensor {} suit two of the config's choices of bits and group size",
             held.front().name);
      }
    }
    if (found == nullptr || !form_.symmetric) return bound;
    const Packing packing = found->packing_shown_by(held[kZeros], matrix_size(values).rows);
    return packing == form_.packing ? bound : with(packing, found->form_.sizes);
  }

 private:
  static constexpr size_t kCodes = 0;
  static constexpr size_t kScales = 1;
  static constexpr size_t kZeros = 2;
  static constexpr size_t kGroups = 3;

  [[nodiscard]] std::shared_ptr<const Gptq> with(Packing packing, GptqForm::Sizes sizes) const {
    return std::make_shared<Gptq>(
        GptqForm{packing, sizes, form_.indexed, form_.symmetric, {}, form_.settings});
  }

  // vLLM never reads a symmetric model's zero points, so releases that name the wrong version go
  // unnoticed. If the first group's differ, the config is wrong about symmetry instead.
  [[nodiscard]] Packing packing_shown_by(const HeldPlane& zeros, int64_t rows) const {
    const int bits = form_.sizes.bits;
    const std::string bytes = zeros.bytes();
    const auto field = [&](int64_t row) {
      return scalar::field_at(reinterpret_cast<const std::byte*>(bytes.data()), row * bits, bits);
    };
    const std::uint32_t stored = field(0);
    for (int64_t row = 1; row < std::min<int64_t>(rows, std::ssize(bytes) * 8 / bits); ++row) {
      if (field(row) != stored) return form_.packing;
    }
    const std::uint32_t middle = 1U << (bits - 1);
    if (stored == middle) return Packing::kGptqSecond;
    if (stored == middle - 1) return Packing::kGptq;
    fail("tensor {} holds {} for each zero point, but the config says sym, which makes them {}",
         zeros.name, stored, middle);
  }

  [[nodiscard]] std::vector<const Gptq*> choices() const {
    std::vector<const Gptq*> all = {this};
    for (const auto& other : others_) all.push_back(other.get());
    return all;
  }

  [[nodiscard]] bool suits(const Dims& values, std::span<const HeldPlane> held) const {
    for (size_t plane = 0; plane < held.size(); ++plane) {
      if (!accepts(plane, held[plane].shape, values)) return false;
    }
    return true;
  }

  // For two that suit the same planes.
  [[nodiscard]] bool groups_like(const Gptq& other, const Dims& values) const {
    return form_.sizes.bits == other.form_.sizes.bits &&
           (form_.indexed || form_.sizes.group >= values.back());
  }

  [[nodiscard]] std::optional<Dims> implied_shape(std::span<const HeldPlane> held) const {
    const Dims& codes = held[kCodes].shape;
    Dims values = held[kScales].shape;
    if (values.size() < 2 || codes.size() != values.size() || volume(codes) == 0 ||
        volume(values) == 0) {
      return std::nullopt;
    }
    const size_t last = values.size() - 1;
    values[last - 1] = values[last];
    if (form_.indexed) {
      if (volume(held[kGroups].shape) == 0 || held[kGroups].shape.empty()) return std::nullopt;
      values[last] = held[kGroups].shape.back();
    } else {
      // Writers that give no indices pad no rows.
      values[last] = form_.packing == Packing::kAwq
                         ? codes[last - 1]
                         : checked_mul(codes[last - 1], kWordBits) / form_.sizes.bits;
    }
    return suits(values, held) ? std::optional(values) : std::nullopt;
  }

  // Where a row's field starts in the cells that it shares with others.
  [[nodiscard]] int bit_of_row(int64_t row) const {
    const auto place = static_cast<int>(row % codes_in_cell(form_.sizes.bits));
    return (form_.packing == Packing::kAwq ? place / 2 + place % 2 * 4 : place) * form_.sizes.bits;
  }

  // The cell has the first word of each group, then the second, and so on.
  void unpack_zeros(const std::byte* cell, int bit, std::span<float> zeros) const {
    const int bits = form_.sizes.bits;
    const std::uint32_t mask = (1U << bits) - 1;
    const bool less_one = form_.packing == Packing::kGptq;
    // GPTQModel subtracts from whole words, so a zero point of 0 borrows from its neighbour. At
    // three bits it wraps around instead.
    const std::uint32_t ones = less_one && bits != 3 ? UINT32_MAX / mask : 0;
    const std::uint32_t one = less_one && bits == 3 ? 1 : 0;
    const std::byte* words = cell + bit / kWordBits * std::ssize(zeros) * 4;
    const int shift = bit % kWordBits;
    const auto word_at = [&](size_t index) {
      std::uint32_t word = 0;
      std::memcpy(&word, words + index * sizeof word, sizeof word);
      return word;
    };
    for (size_t group = 0; group < zeros.size(); ++group) {
      std::uint32_t field = (word_at(group) + ones) >> shift;
      if (shift + bits > kWordBits) field |= word_at(zeros.size() + group) << (kWordBits - shift);
      zeros[group] = static_cast<float>((field + one) & mask);
    }
  }

  GptqForm form_;
  std::vector<std::shared_ptr<const Gptq>> others_;
};

}  // namespace

CodecPtr gptq_codec(const GptqForm& form) { return std::make_shared<Gptq>(form); }

const GptqForm* gptq_form(const Codec& codec) {
  const auto* own = dynamic_cast<const Gptq*>(&codec);
  return own != nullptr ? &own->form() : nullptr;
}

}  // namespace reloom

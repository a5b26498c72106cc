#include "codecs/fp8.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <tuple>
#include <utility>

#include "kernels/fp8.h"

namespace reloom {
namespace {

constexpr size_t kCodes = 0;
constexpr size_t kScales = 1;
// Quantizing leaves about 0.9996.
constexpr double kLeastCorrelation = 0.999;

// E4M3 rounds by a sixteenth at most, and bf16 may have rounded the product again. Its smallest
// codes are evenly spaced, and even in a block with an outlier far closer than the matrix's
// deviation.
bool is_within_rounding(const Corners& corners) {
  return std::ranges::equal(corners.values[0], corners.values[1], [&](float a, float b) {
    const double size = std::max(std::abs(a), std::abs(b));
    return std::abs(a - b) <= size * (1.0 / 16 + 1.0 / 128) + corners.deviation / 256;
  });
}

// Whether one side has no more magnitudes than one block of E4M3 can, and the other far more.
bool shows_grid(const Corners& corners) {
  constexpr size_t kMagnitudes = 127;
  std::array<std::set<float>, 2> magnitudes;
  for (size_t side = 0; side < 2; ++side) {
    for (const float value : corners.values[side]) magnitudes[side].insert(std::abs(value));
  }
  const auto [few, many] = std::minmax({magnitudes[0].size(), magnitudes[1].size()});
  return few <= kMagnitudes && 2 * few <= many;
}

class Fp8 final : public Codec {
 public:
  Fp8(const Fp8Form& form, Naming naming)
      : Codec({.name = "fp8-block",
               .precision = "fp8",
               .label = "FP8 weights",
               .planes = {{{DType::kF8E4M3}, {1, 1}}, {form.scales, form.block}},
               .sums_loss = true},
              std::move(naming)),
        form_(form) {}

  [[nodiscard]] const Fp8Form& form() const { return form_; }

  void decode(const Window& window, const Lines<std::byte>& out) const override {
    const Cells& stored = window.planes[kScales];
    const int64_t count = ceil_div(window.columns.size, block().columns);
    std::vector<float> scales(static_cast<size_t>(count));
    const std::byte* widened = nullptr;
    for (int64_t row = 0; row < window.rows.size; ++row) {
      if (const std::byte* line = stored.row(row); line != widened) {
        std::ignore = convert_lines({plain_encoding(stored.dtype), {{line}}, {}, 1, count},
                                    DType::kF32, {{reinterpret_cast<std::byte*>(scales.data())}});
        widened = line;
      }
      decode_fp8({{window.planes[kCodes].row(row), static_cast<size_t>(window.columns.size)},
                  scales.data(),
                  block().columns},
                 out.line(row));
    }
  }

  bool encode(const SourceLines& in, const Scaling& /*scaling*/, const Window& window,
              Loss* loss) const override {
    const Cells& codes = window.planes[kCodes];
    for (int64_t row = 0; row < in.count; row += block().rows) {
      if (!encode_fp8(in.some_lines(row, std::min(block().rows, in.count - row)),
                      {block().columns, form_.power_of_two}, {{codes.row(row)}, codes.stride},
                      window.planes[kScales].row(row), loss)) {
        return false;
      }
    }
    return true;
  }

  [[nodiscard]] Evidence weigh(const Corners& corners) const override {
    const bool near = corners.correlation >= kLeastCorrelation &&
                      (!corners.differs || is_within_rounding(corners));
    if (!near) return Evidence::kAgainst;
    return shows_grid(corners) ? Evidence::kFor : Evidence::kNone;
  }

 private:
  Fp8Form form_;
};

}  // namespace

CodecPtr fp8_codec(const Fp8Form& form, Naming naming) {
  return std::make_shared<Fp8>(form, std::move(naming));
}

const Fp8Form* fp8_form(const Codec& codec) {
  const auto* own = dynamic_cast<const Fp8*>(&codec);
  return own != nullptr ? &own->form() : nullptr;
}

}  // namespace reloom

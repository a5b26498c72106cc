#include "codecs/nvfp4.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "kernels/fp4.h"

namespace reloom {
namespace {

constexpr size_t kCodes = 0;
constexpr size_t kScales = 1;
constexpr size_t kGlobal = 2;

// It gives the peak the largest code under the largest scale.
float global_scale(float peak, bool divides) {
  constexpr float kReach = kLargestFp4 * scalar::kLargestFp8;
  // From here up, the global scale and every factor are normal numbers.
  constexpr float kLeastPeak = 0x1p-100F;
  if (peak == 0) return 1;
  return divides ? kReach / std::max(peak, kLeastPeak) : std::max(peak, kLeastPeak) / kReach;
}

class Nvfp4 final : public Codec {
 public:
  Nvfp4(const Nvfp4Form& form, Naming naming)
      : Codec({.name = "nvfp4",
               .precision = "nvfp4",
               .label = "NVFP4 weights",
               .variant = form.divides ? "divides" : "multiplies",
               .planes = {{{DType::kU8}, {1, 2}},
                          {{DType::kF8E4M3}, {1, kNvfp4Block}},
                          {{DType::kF32}, kWholeMatrix}},
               .peak_of = Peak::kFusedMatrices,
               .ragged = false,
               .sums_loss = true},
              std::move(naming)),
        form_(form) {}

  [[nodiscard]] const Nvfp4Form& form() const { return form_; }

  void decode(const Window& window, const Lines<std::byte>& out) const override {
    const auto blocks = static_cast<size_t>(window.columns.size / kNvfp4Block);
    const Fp4Scales scales = scales_of(window);
    for (int64_t row = 0; row < window.rows.size; ++row) {
      decode_nvfp4(window.planes[kCodes].row(row), {window.planes[kScales].row(row), blocks},
                   scales, out.line(row));
    }
  }

  bool encode(const SourceLines& in, const Scaling& scaling, const Window& window,
              Loss* loss) const override {
    if (scaling.given == Scaling::Given::kNone) {
      const float global = global_scale(scaling.peak, form_.divides);
      std::memcpy(window.planes[kGlobal].first, &global, sizeof global);
    }
    Fp4Choice choice = form_.search ? Fp4Choice::kSearched : Fp4Choice::kNearest;
    if (scaling.given == Scaling::Given::kAll) choice = Fp4Choice::kGiven;
    const Cells& codes = window.planes[kCodes];
    const Cells& scales = window.planes[kScales];
    return encode_fp4(in, scales_of(window), choice,
                      {{{codes.first}, codes.stride}, {{scales.first}, scales.stride}}, loss);
  }

  // From 7 to 6 is no further than from 5.
  [[nodiscard]] float capacity(const Window& window) const override {
    const float global = std::abs(scales_of(window).global);
    const float most =
        7 * (form_.divides ? scalar::kLargestFp8 / global : scalar::kLargestFp8 * global);
    return std::isfinite(global) && global > 0 ? most : 0;
  }

  [[nodiscard]] Dims plane_shape(size_t plane, const Dims& values) const override {
    if (plane != kGlobal) return Codec::plane_shape(plane, values);
    Dims shape;
    for (size_t axis = 0; axis + 2 < values.size(); ++axis) shape.push_back(values[axis]);
    if (form_.divides) shape.push_back(1);
    return shape;
  }

  // Axes of size 1 come and go between a program's versions.
  [[nodiscard]] bool accepts(size_t plane, const Dims& shape, const Dims& values) const override {
    const Dims written = plane_shape(plane, values);
    return plane == kGlobal ? volume(shape) == volume(written) : shape == written;
  }

 private:
  [[nodiscard]] Fp4Scales scales_of(const Window& window) const {
    Fp4Scales scales{form_.divides ? Fp4Scales::Kind::kDivided : Fp4Scales::Kind::kMultiplied};
    std::memcpy(&scales.global, window.planes[kGlobal].first, sizeof scales.global);
    return scales;
  }

  Nvfp4Form form_;
};

}  // namespace

CodecPtr nvfp4_codec(const Nvfp4Form& form, Naming naming) {
  return std::make_shared<Nvfp4>(form, std::move(naming));
}

const Nvfp4Form* nvfp4_form(const Codec& codec) {
  const auto* own = dynamic_cast<const Nvfp4*>(&codec);
  return own != nullptr ? &own->form() : nullptr;
}

}  // namespace reloom

#include "codecs/mxfp4.h"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "kernels/fp4.h"

namespace reloom {
namespace {

class Mxfp4 final : public Codec {
 public:
  Mxfp4(const Mxfp4Form& form, Naming naming)
      : Codec({.name = "mxfp4",
               .precision = "mxfp4",
               .label = form.blocked ? "MXFP4 experts" : "MXFP4 weights",
               .planes = {{form.codes, {1, kMxfp4Block}}, {form.scales, {1, kMxfp4Block}}},
               .ragged = false,
               .sums_loss = true,
               .needs_rows = form.blocked,
               .fused = form.blocked ? std::optional(Encoding::kMxfp4) : std::nullopt},
              std::move(naming)),
        form_(form) {}

  void decode(const Window& window, const Lines<std::byte>& out) const override {
    const Cells& codes = window.planes[kFusedCodes];
    const Cells& scales = window.planes[kFusedScales];
    std::ignore = convert_lines({Encoding::kMxfp4,
                                 {{codes.first}, codes.stride},
                                 {{scales.first}, scales.stride},
                                 window.rows.size,
                                 window.columns.size},
                                DType::kF32, out);
  }

  bool encode(const SourceLines& in, const Scaling& scaling, const Window& window,
              Loss* loss) const override {
    const Cells& codes = window.planes[kFusedCodes];
    const Cells& scales = window.planes[kFusedScales];
    Fp4Choice choice = form_.search ? Fp4Choice::kSearched : Fp4Choice::kNearest;
    if (scaling.given == Scaling::Given::kAll) choice = Fp4Choice::kGiven;
    return encode_fp4(in, {}, choice,
                      {{{codes.first}, codes.stride}, {{scales.first}, scales.stride}}, loss);
  }

  [[nodiscard]] Dims plane_shape(size_t plane, const Dims& values) const override {
    Dims shape = Codec::plane_shape(plane, values);
    if (plane != kFusedCodes) return shape;
    if (form_.blocked) {
      shape.push_back(kMxfp4BlockBytes);
    } else {
      shape.back() *= kMxfp4BlockBytes;
    }
    return shape;
  }

  // Any codes, under the three powers of two that bring them near the deviation.
  [[nodiscard]] std::vector<std::uint8_t> likely_bytes(size_t plane,
                                                       double deviation) const override {
    constexpr double kCodeDeviation = 2.93;
    if (plane == kFusedCodes) return {};
    const int middle = 127 + std::ilogb(deviation / kCodeDeviation);
    return {static_cast<std::uint8_t>(middle - 1), static_cast<std::uint8_t>(middle),
            static_cast<std::uint8_t>(middle + 1)};
  }

 private:
  Mxfp4Form form_;
};

CodecPtr gpt_oss_codec(const std::string& separator) {
  return mxfp4_codec({.search = false, .blocked = true},
                     {"gpt-oss", {separator + "blocks", separator + "scales"}});
}

}  // namespace

CodecPtr mxfp4_codec(const Mxfp4Form& form, Naming naming) {
  return std::make_shared<Mxfp4>(form, std::move(naming));
}

CodecPtr mxfp4_codec() { return gpt_oss_codec("_"); }

CodecPtr dotted_mxfp4_codec() { return gpt_oss_codec("."); }

}  // namespace reloom

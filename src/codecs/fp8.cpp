#include "codecs/fp8.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "codecs/fp8_scales.h"
#include "kernels/fp8.h"

namespace reloom {
namespace {

constexpr size_t kCodes = 0;
constexpr size_t kScales = 1;

CodecTraits traits_of(const Fp8Form& form) {
  const bool whole = form.block == kWholeMatrix;
  const bool micro = form.block == Fp8Form::kMicroBlock && form.power_of_two;
  std::string name = form.block == Fp8Form::kChannel ? "fp8-channel" : "fp8-block";
  if (whole || micro) name = whole ? "fp8-tensor" : "mxfp8";
  return {.name = std::move(name),
          .precision = micro ? "mxfp8" : "fp8",
          .label = micro ? "MXFP8 weights" : "FP8 weights",
          .planes = {{{DType::kF8E4M3}, {1, 1}}, {form.scales, form.block}},
          // vLLM rounds every value again if the matrices that it fuses differ in their scales.
          .peak_of = whole ? Codec::Peak::kFusedMatrices : Codec::Peak::kNone,
          .sums_loss = true};
}

// Under a release's scales, which may be zero or negative. `scales` is spoilt.
bool encode_under(const SourceLines& in, std::span<float> scales, int64_t width,
                  const Lines<std::byte>& codes, Loss* loss) {
  std::vector<int64_t> negative;
  for (int64_t block = 0; float& scale : scales) {
    if (!std::isfinite(scale)) return false;
    if (scale < 0) negative.push_back(block);
    // The least of all scales clips every value but zero, and all decode to zero.
    scale = std::max(std::abs(scale), std::numeric_limits<float>::denorm_min());
    ++block;
  }
  encode_fp8(in, {scales.data(), width}, codes, loss);
  for (const int64_t block : negative) {
    const Range columns = intersect({block * width, width}, {0, in.length});
    for (int64_t line = 0; line < in.count; ++line) {
      for (int64_t at = columns.begin; at < columns.end(); ++at) {
        codes.line(line)[at] ^= std::byte{128};
      }
    }
  }
  return true;
}

class Fp8 final : public Codec {
 public:
  Fp8(const Fp8Form& form, Naming naming)
      : Codec(traits_of(form), std::move(naming)), form_(form) {}

  [[nodiscard]] const Fp8Form& form() const { return form_; }

  void decode(const Window& window, const Lines<std::byte>& out) const override {
    const Cells& stored = window.planes[kScales];
    std::vector<float> scales = scales_for(window);
    const std::byte* widened = nullptr;
    for (int64_t row = 0; row < window.rows.size; ++row) {
      if (const std::byte* line = stored.row(row); line != widened) {
        load_fp8_scales(line, stored.dtype, scales);
        widened = line;
      }
      decode_fp8({window.planes[kCodes].row(row), static_cast<size_t>(window.columns.size)},
                 {scales.data(), form_.block.columns}, out.line(row));
    }
  }

  bool encode(const SourceLines& in, const Scaling& scaling, const Window& window,
              Loss* loss) const override {
    const Cells& codes = window.planes[kCodes];
    const Cells& stored = window.planes[kScales];
    const int64_t width = form_.block.columns;
    const bool whole = form_.block == kWholeMatrix;
    const bool given = scaling.given == Scaling::Given::kAll ||
                       (whole && scaling.given == Scaling::Given::kMatrix);
    std::vector<float> scales = scales_for(window);
    for (int64_t row = 0; row < in.count; row += block().rows) {
      const SourceLines lines = in.some_lines(row, std::min(block().rows, in.count - row));
      const Lines<std::byte> out{{codes.row(row)}, codes.stride};
      if (!find_block_peaks(lines, width, scales.data())) return false;
      if (given) {
        load_fp8_scales(stored.row(row), stored.dtype, scales);
        if (!encode_under(lines, scales, width, out, loss)) return false;
        continue;
      }
      if (whole) scales.front() = scaling.peak;
      choose_fp8_scales(form_, lines, stored.dtype, scales);
      if (!store_fp8_scales(scales, stored.dtype, stored.row(row))) return false;
      encode_fp8(lines, {scales.data(), width}, out, loss);
    }
    return true;
  }

  [[nodiscard]] float capacity(const Window& window) const override {
    float scale = 0;
    load_fp8_scales(window.planes[kScales].first, window.planes[kScales].dtype, {&scale, 1});
    return kFp8Reach * std::abs(scale);
  }

  [[nodiscard]] Dims plane_shape(size_t plane, const Dims& values) const override {
    if (plane == kCodes) return values;
    // transformers keeps both axes for stacked experts.
    return scales_shape(values, std::max(form_.scale_axes, values.size() > 2 ? 2 : 0));
  }

  [[nodiscard]] bool accepts(size_t plane, const Dims& shape, const Dims& values) const override {
    if (plane == kCodes) return shape == values;
    const auto has = [&](int axes) { return shape == scales_shape(values, axes); };
    if (form_.scale_axes == 4 &&
        (has(4) || (shape.empty() && volume(scales_shape(values, 2)) == 1))) {
      return true;
    }
    return has(2) || has(1) || has(0);
  }

 private:
  [[nodiscard]] std::vector<float> scales_for(const Window& window) const {
    return std::vector<float>(
        static_cast<size_t>(ceil_div(window.columns.size, form_.block.columns)));
  }

  [[nodiscard]] Dims scales_shape(const Dims& values, int axes) const {
    const Dims grid = Codec::plane_shape(kScales, values);
    Dims shape(std::span(grid.begin(), grid.size() - 2));
    const Block cells = matrix_size(grid);
    if (axes > 0 || form_.block != kWholeMatrix) shape.push_back(cells.rows);
    if (axes == 4) shape.push_back(1);
    if (axes > 1 || form_.block.columns != Block::kAll) shape.push_back(cells.columns);
    if (axes == 4) shape.push_back(1);
    return shape;
  }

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

// transformers' `fp8`: E4M3 codes, each times the scale of its block. See docs/quantization.md.

#include <algorithm>
#include <cmath>
#include <set>
#include <tuple>

#include "base/json.h"
#include "codecs/codec.h"

namespace reloom {
namespace {

constexpr size_t kCodes = 0;
constexpr size_t kScales = 1;
constexpr Block kUsualBlock = {128, 128};
constexpr int64_t kLargestSide = 1024;
// Quantizing leaves about 0.9996.
constexpr double kLeastCorrelation = 0.999;

bool declares_blocks(const Json& settings) {
  if (optional_value<std::string>(settings, "quant_method") != "fp8") return false;
  const auto format = optional_value<std::string>(settings, "fmt").value_or("e4m3");
  return (format == "e4m3" || format == "float8_e4m3fn") &&
         optional_value<std::string>(settings, "activation_scheme").value_or("dynamic") ==
             "dynamic" &&
         find_value(settings, "weight_block_size") != nullptr;
}

Block read_block(const Json& settings) {
  const Json* size = find_value(settings, "weight_block_size");
  if (!size->is_array() || size->size() != 2) {
    fail("weight_block_size is {}, not two numbers", json_brief(*size));
  }
  const Block block{json_as<int64_t>((*size)[0], "weight_block_size"),
                    json_as<int64_t>((*size)[1], "weight_block_size")};
  if (std::min(block.rows, block.columns) < 1 ||
      std::max(block.rows, block.columns) > kLargestSide) {
    fail("weight_block_size is {}; each side must be from 1 to {}", json_brief(*size),
         kLargestSide);
  }
  return block;
}

bool has_power_of_two_scales(const Json& settings) {
  return optional_value<std::string>(settings, "scale_fmt") == "ue8m0";
}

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

class Fp8Block final : public Codec {
 public:
  Fp8Block(Block scaled, bool power_of_two)
      : Codec({.name = "fp8-block",
               .precision = "fp8",
               .label = "FP8 weights",
               .scope = "fp8 in e4m3, with dynamic activations and a weight_block_size",
               .planes = {{"", {DType::kF8E4M3}, {1, 1}},
                          {"_scale_inv", {DType::kF32, DType::kBF16, DType::kF16}, scaled}},
               .sums_loss = true}),
        power_of_two_(power_of_two) {}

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

  bool encode(const SourceLines& in, float /*peak*/, const Window& window,
              Loss* loss) const override {
    const Cells& codes = window.planes[kCodes];
    for (int64_t row = 0; row < in.count; row += block().rows) {
      if (!encode_fp8(in.some_lines(row, std::min(block().rows, in.count - row)),
                      {block().columns, power_of_two_}, {{codes.row(row)}, codes.stride},
                      window.planes[kScales].row(row), loss)) {
        return false;
      }
    }
    return true;
  }

  [[nodiscard]] std::vector<CodecPtr> read_config(const Json& settings) const override {
    if (!declares_blocks(settings)) return {};
    return {std::make_shared<Fp8Block>(read_block(settings), has_power_of_two_scales(settings))};
  }

  [[nodiscard]] Json write_config(const CodecUsage& usage) const override {
    Json settings = {{"quant_method", "fp8"},
                     {"fmt", "e4m3"},
                     {"activation_scheme", "dynamic"},
                     {"weight_block_size", {block().rows, block().columns}},
                     {"modules_to_not_convert", usage.plain_modules}};
    if (power_of_two_) settings["scale_fmt"] = "ue8m0";
    return settings;
  }

  // Values that did not change keep their place on such a grid.
  [[nodiscard]] CodecPtr following(const Json& settings) const override {
    return std::make_shared<Fp8Block>(block(), has_power_of_two_scales(settings));
  }

  [[nodiscard]] Evidence weigh(const Corners& corners) const override {
    const bool near = corners.correlation >= kLeastCorrelation &&
                      (!corners.differs || is_within_rounding(corners));
    if (!near) return Evidence::kAgainst;
    return shows_grid(corners) ? Evidence::kFor : Evidence::kNone;
  }

 private:
  bool power_of_two_;
};

}  // namespace

CodecPtr fp8_block_codec() { return std::make_shared<Fp8Block>(kUsualBlock, false); }

}  // namespace reloom

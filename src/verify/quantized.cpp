#include "verify/quantized.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "verify/probe.h"

namespace reloom {
namespace {

// Quantizing leaves about 0.99 and 0.9996.
constexpr double kMxfp4Alike = 0.95;
constexpr double kFp8Alike = 0.999;

using Corner = std::array<std::vector<float>, 2>;  // By side.

// Reads the same few blocks of any expert, on both sides.
class Corners {
 public:
  Corners(CheckedReader& first, CheckedReader& second, const ParameterPair& pair)
      : probes_{probe(first.source(), pair.first), probe(second.source(), pair.second)},
        workers_{Worker{Gatherer(first)}, Worker{Gatherer(second)}} {}

  Corner read(int64_t expert) {
    return {probes_[0].read(expert, workers_[0]), probes_[1].read(expert, workers_[1])};
  }

 private:
  static Probe probe(const Source& source, size_t parameter) {
    const auto& size = source.model()[parameter].size;
    const int64_t columns = std::min(size[kColumn], kMxfp4Block);
    std::vector<Element> elements;
    for (int64_t i = 0; i < std::min<int64_t>(size[kRow], 16) * columns; ++i) {
      elements.push_back({parameter, i / columns, i % columns});
    }
    return {source, elements};
  }

  std::array<Probe, 2> probes_;
  std::array<Worker, 2> workers_;
};

bool is_nearest_code(double rounded, double exact) {
  constexpr std::array kMagnitudes = {0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
  const auto closer = [&](double code) {
    return std::abs(code - std::abs(exact)) < std::abs(rounded - exact);
  };
  return std::ranges::count(kMagnitudes, std::abs(rounded)) == 1 &&
         std::ranges::none_of(kMagnitudes, closer);
}

// Under any encoder's rules for scales and ties. Both are whole blocks.
bool is_mxfp4_of(std::span<const float> rounded, std::span<const float> exact) {
  constexpr auto kBlock = static_cast<size_t>(kMxfp4Block);
  for (size_t first = 0; first < exact.size(); first += kBlock) {
    float largest = 0;
    for (const float value : exact.subspan(first, kBlock))
      largest = std::max(largest, std::abs(value));
    const auto fits = [&](int exponent) {
      for (size_t i = first; i < first + kBlock; ++i) {
        if (!is_nearest_code(std::ldexp(double{rounded[i]}, -exponent),
                             std::ldexp(double{exact[i]}, -exponent))) {
          return false;
        }
      }
      return true;
    };
    // Encoders round the scale down or up.
    const int lower = largest == 0 ? 0 : std::ilogb(largest) - 2;
    if (!fits(lower) && !fits(lower + 1)) return false;
  }
  return true;
}

// E4M3 rounds by a sixteenth at most, and bf16 may have rounded the product again. Its smallest
// codes are evenly spaced, and even in a block with an outlier far closer than the matrix's
// deviation.
bool is_within_fp8_rounding(const Corner& corner, const Moments& moments) {
  const double floor = std::sqrt(moments.squares[0] / moments.count) / 256;
  for (size_t i = 0; i < corner[0].size(); ++i) {
    const double size = std::max(std::abs(corner[0][i]), std::abs(corner[1][i]));
    if (std::abs(corner[0][i] - corner[1][i]) > size * (1.0 / 16 + 1.0 / 128) + floor) return false;
  }
  return true;
}

// Whether one side has no more magnitudes than one block of E4M3 can, and the other far more.
bool shows_fp8_grid(const Corner& corner) {
  constexpr size_t kFp8Magnitudes = 127;
  std::array<std::set<float>, 2> magnitudes;
  for (size_t side = 0; side < 2; ++side) {
    for (const float value : corner[side]) magnitudes[side].insert(std::abs(value));
  }
  const auto [few, many] = std::minmax({magnitudes[0].size(), magnitudes[1].size()});
  return few <= kFp8Magnitudes && 2 * few <= many;
}

}  // namespace

std::optional<std::string_view> find_quantization(CheckedReader& first, CheckedReader& second,
                                                  const ParameterPair& pair,
                                                  const Difference& difference,
                                                  const Runner& runner) {
  const Parameter& parameter = first.source().model()[pair.first];
  if (!parameter.is_matrix()) return std::nullopt;
  bool mxfp4 = parameter.per_expert && parameter.size[kColumn] % kMxfp4Block == 0 &&
               difference.lowest_correlation >= kMxfp4Alike;
  bool fp8 = std::ranges::all_of(difference.experts, [](const ExpertDifference& expert) {
    return expert.correlation() >= kFp8Alike;
  });
  bool on_fp8_grid = first.source().storage(pair.first).origin == Encoding::kFp8 ||
                     second.source().storage(pair.second).origin == Encoding::kFp8;
  Corners corners(first, second, pair);
  for (int64_t expert = 0; expert < parameter.size[kExpert] && (mxfp4 || fp8); ++expert) {
    runner.poll();
    const Corner corner = corners.read(expert);
    const auto& [a, b] = corner;
    mxfp4 = mxfp4 && a != b && (is_mxfp4_of(a, b) || is_mxfp4_of(b, a));
    const ExpertDifference& found = difference.experts[static_cast<size_t>(expert)];
    fp8 = fp8 && (!found.differs || is_within_fp8_rounding(corner, found.moments));
    on_fp8_grid = on_fp8_grid || (fp8 && shows_fp8_grid(corner));
  }
  if (mxfp4) return "mxfp4";
  if (fp8 && on_fp8_grid) return "fp8";
  return std::nullopt;
}

}  // namespace reloom

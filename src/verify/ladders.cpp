#include "verify/ladders.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <set>

namespace reloom {
namespace {

// A value may have passed through bf16 before it was encoded, while it was divided by its scale,
// and after it was decoded.
constexpr float kBf16Slack = 3.0F / 256;
// A search, or AWQ, may clip a block's largest values to less than half.
constexpr float kDeepClipping = 1.5F;

// E4M3 rounds by a sixteenth, and a scale that is rounded down clips by an eighth.
constexpr Leeway kE4M3Leeway = {0.5F, 1.0F / 16, 0x1p-17F, 1.0F / 256, 0.25F, kBf16Slack};
// Half a step is a quarter of the level at most, or near zero a twelfth of the peak.
constexpr Leeway kE2M1Leeway = {0.5F, 0.25F, 0.1F, 1.0F / 256, kDeepClipping, kBf16Slack};
// bitsandbytes may quantize its scales too, after the codes are chosen.
constexpr Leeway kTableLeeway = {0.5F, 0.25F, 0.1F, 0, 0.25F, 1.0F / 32, 1.0F / 24};

// Encoders add the zero point in bf16, which moves a boundary by up to a quarter of an 8-bit step.
constexpr Leeway integer_leeway(int bits) {
  const auto codes = static_cast<float>(1 << bits);
  return {0.5F + codes / 1024, 0, 1.5F / (codes - 2), 1.0F / 256, kDeepClipping, kBf16Slack};
}

constexpr std::array<Ladder, 10> kLadders = {{{"mxfp4", 4, false, kE2M1Leeway},
                                              {"nvfp4", 4, false, kE2M1Leeway},
                                              {"int4", 4, true, integer_leeway(4)},
                                              {"nf4", 4, false, kTableLeeway},
                                              {"fp8", 8, false, kE4M3Leeway},
                                              {"int8", 8, true, integer_leeway(8)},
                                              {"mxfp8", 8, false, kE4M3Leeway},
                                              {"fp4", 4, false, kTableLeeway},
                                              {"int2", 2, true, integer_leeway(2)},
                                              {"int3", 3, true, integer_leeway(3)}}};

const Ladder* ladder_named(std::string_view precision) {
  const auto* found = std::ranges::find(kLadders, precision, &Ladder::precision);
  return found != kLadders.end() ? found : nullptr;
}

// The levels that a decoded matrix is looked for on.
struct Lattice {
  std::string_view precision;
  std::vector<double> levels;  // In order.
  size_t tops = SIZE_MAX;      // How many of the largest a run's peak need be tried on.
  int64_t block = Block::kAll;
  bool power_of_two = false;
};

std::vector<double> mirrored(std::vector<double> levels) {
  for (size_t at = levels.size(); at-- > 0;) levels.push_back(-levels[at]);
  levels.push_back(0);
  std::ranges::sort(levels);
  return levels;
}

// With a zero point, they may all lie on one side of zero.
std::vector<double> integer_levels(int bits) {
  std::vector<double> levels;
  for (int code = 1; code < 1 << bits; ++code) levels.push_back(code);
  return mirrored(levels);
}

std::vector<double> e4m3_levels() {
  std::vector<double> levels;
  for (int code = 1; code < 127; ++code) {
    levels.push_back(code < 8 ? code : std::ldexp(8 + code % 8, code / 8 - 1));
  }
  return mirrored(levels);
}

const std::vector<Lattice>& lattices() {
  static const std::vector<double> e2m1 = mirrored({0.5, 1, 1.5, 2, 3, 4, 6});
  static const std::vector<Lattice> all = {
      {.precision = "mxfp4", .levels = e2m1, .block = 32, .power_of_two = true},
      {.precision = "nvfp4", .levels = e2m1, .block = 16},
      {"int4", integer_levels(4)},
      {"nf4",
       {-1, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0910, 0, 0.0796, 0.1609, 0.2461, 0.3379,
        0.4407, 0.5626, 0.7230, 1}},
      {"fp4", mirrored({0.0625, 2, 3, 4, 6, 8, 12})},
      {"fp8", e4m3_levels(), 8},
      {"int8", integer_levels(8)}};
  return all;
}

// Whether the values are levels under some scale, as nearly as bf16 leaves them and their peak.
bool lies_on(const Lattice& lattice, std::span<const float> run) {
  const double peak = std::ranges::max(run, {}, [](float value) { return std::abs(value); });
  const std::vector<double>& levels = lattice.levels;
  for (size_t rank = 0; rank < std::min(lattice.tops, levels.size()); ++rank) {
    const double scale = peak / levels[peak > 0 ? levels.size() - 1 - rank : rank];
    if (!std::isfinite(scale) || scale <= 0) break;
    if (lattice.power_of_two && scale != std::ldexp(1, std::ilogb(scale))) continue;
    const auto is_level = [&](float value) {
      const double code = value / scale;
      const auto level = std::ranges::lower_bound(levels, code - std::abs(code) / 128);
      return level != levels.end() && *level <= code + std::abs(code) / 128;
    };
    if (std::ranges::all_of(run, is_level)) return true;
  }
  return false;
}

// Runs with a few different values say nothing, and about one in six lies on 8 bits by chance.
std::vector<const Lattice*> lattices_under(const MatrixAt& matrix, Axis along) {
  constexpr int64_t kRuns = 24;
  constexpr size_t kFewestValues = 3;
  constexpr int64_t kFewestRuns = 8;
  std::vector<const Lattice*> left;
  for (const Lattice& lattice : lattices()) left.push_back(&lattice);
  const int64_t lines = matrix.size(other_axis(along));
  const int64_t across = matrix.size(along) / kLevelRun;
  const int64_t runs = std::min(kRuns, lines * across);
  int64_t telling = 0;
  for (int64_t number = 0; number < runs && !left.empty(); ++number) {
    const Range line{number * lines / runs, 1};
    const Range part{number % across * kLevelRun, kLevelRun};
    const auto run = along == kColumn ? matrix.read(line, part) : matrix.read(part, line);
    if (std::set(run.begin(), run.end()).size() < kFewestValues) continue;
    ++telling;
    std::erase_if(left, [&](const Lattice* lattice) { return !lies_on(*lattice, run); });
  }
  if (telling < kFewestRuns) left.clear();
  return left;
}

// The group of each column, where a plane lists them as GPTQ's does.
std::vector<std::int32_t> listed_groups(const Fragment& fragment, int64_t length) {
  const CodedTensor& coded = *fragment.coded;
  for (const auto& [chunk, grid] : coded.planes) {
    if (grid.block != Block{Block::kAll, 1} || chunk->dtype() != DType::kI32 ||
        grid.columns != length) {
      continue;
    }
    std::vector<std::int32_t> groups(static_cast<size_t>(length));
    const int64_t matrix = matrix_at(coded.stored->shape, fragment.piece.origin);
    chunk->blob().read(chunk->payload().offset + grid.offset(matrix, 0, 0),
                       std::as_writable_bytes(std::span(groups)));
    return groups;
  }
  return {};
}

// Each group is filled up to whole runs with its last member, which adds no level.
void lay_out_runs(Quantized& way, int64_t length, int64_t block,
                  std::span<const std::int32_t> listed = {}) {
  block = std::min(block, length);
  way.regrouped = !listed.empty() || (block % kLevelRun != 0 && block != length);
  way.block = round_up(block, kLevelRun);
  if (!way.regrouped && length % kLevelRun == 0) return;
  std::map<int64_t, std::vector<int64_t>> groups;
  for (int64_t at = 0; at < length; ++at) {
    groups[listed.empty() ? at / block : listed[static_cast<size_t>(at)]].push_back(at);
  }
  for (auto& [group, members] : groups) {
    members.resize(static_cast<size_t>(round_up(std::ssize(members), kLevelRun)), members.back());
    way.places.insert(way.places.end(), members.begin(), members.end());
  }
  if (!listed.empty()) way.block = std::ssize(way.places);
  // Groups in their natural order need no list.
  if (std::ssize(way.places) == length && std::ranges::is_sorted(way.places)) {
    way.places.clear();
    way.regrouped = false;
  }
}

// bitsandbytes may round its scales to 8 bits, under scales of their own. The widest step of those
// codes is 0.9 / 64.
float nested_scale_error(const CodedTensor& coded) {
  constexpr float kHalfStep = 1.0F / 128;
  float largest = 0;
  for (const auto& [chunk, grid] : coded.planes) {
    if (!chunk->tensor_name().ends_with(".nested_absmax")) continue;
    std::vector<float> scales;
    const int64_t count = volume(chunk->box().shape);
    for (int64_t at = 0; at < count; at += std::ssize(scales)) {
      scales.resize(static_cast<size_t>(std::min(count - at, 16 * kKiB)));
      chunk->blob().read(chunk->payload().offset + at * size_of(DType::kF32),
                         std::as_writable_bytes(std::span(scales)));
      largest = std::max(largest, peak_of(scales));
    }
  }
  return kHalfStep * largest;
}

// The values that share a scale. Zero points may be packed over more rows.
Block scaled_block(const Codec& codec) {
  Block least = kWholeMatrix;
  for (const Plane& plane : std::span(codec.planes).subspan(1)) {
    if (plane.block == Block{Block::kAll, 1}) continue;
    least = {std::min(least.rows, plane.block.rows), std::min(least.columns, plane.block.columns)};
  }
  return least;
}

// Where other lines share the scale, a line's own peak is no measure of the step.
Leeway leeway_for(const Ladder& ladder, double typical, bool shares_scale) {
  constexpr float kLargestPeak = 64;
  Leeway leeway = ladder.leeway;
  if (shares_scale) leeway.floor = std::clamp(kLargestPeak * leeway.of_peak, leeway.floor, 1.0F);
  leeway.floor *= static_cast<float>(typical);
  leeway.blur *= static_cast<float>(typical);
  return leeway;
}

}  // namespace

const Ladder* ladder_of(const Codec& codec) { return ladder_named(codec.precision); }

std::vector<Quantized> ways_quantized(const MatrixAt& matrix, double typical) {
  std::vector<Quantized> ways;
  if (const Fragment* fragment = matrix.coded()) {
    const Codec& codec = fragment->coded->codec();
    const Ladder* ladder = ladder_of(codec);
    if (ladder == nullptr) return ways;
    Quantized& way =
        ways.emplace_back(Quantized{ladder, &codec, fragment->piece.transposed() ? kRow : kColumn});
    Block block = scaled_block(codec);
    const int64_t length = matrix.size(way.along);
    const bool has_whole_blocks = length % block.columns == 0;
    // Blocks that run on from row to row start anywhere, and may have their peak in another row.
    if (codec.planes.front().flat && !has_whole_blocks) block = {Block::kAll, length};
    lay_out_runs(way, length, block.columns, listed_groups(*fragment, length));
    way.leeway = leeway_for(*ladder, typical, block.rows > 1);
    if (has_whole_blocks && way.places.empty()) {
      way.scale_error = nested_scale_error(*fragment->coded);
    }
    return ways;
  }
  for (const Axis along : {kColumn, kRow}) {
    for (const Lattice* lattice : lattices_under(matrix, along)) {
      const Ladder* ladder = ladder_named(lattice->precision);
      Quantized& way = ways.emplace_back(Quantized{ladder, nullptr, along});
      lay_out_runs(way, matrix.size(along), lattice->block);
      way.leeway = leeway_for(*ladder, typical, ladder->bits == 8);
    }
  }
  return ways;
}

Quantized unquantized(const MatrixAt& matrix) {
  Quantized way{.leeway = {.slack = kBf16Slack}};
  lay_out_runs(way, matrix.size(kColumn), kLevelRun);
  return way;
}

}  // namespace reloom

#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "verify/ladders.h"

// Whether one matrix is another, quantized. Every value is judged.
namespace reloom {

// About the most memory that one judgement takes.
constexpr int64_t kFitMemory = 2 * (MatrixLines::kMostBytes + Gatherer::kScratch) + kMiB;

// What the exact matrix was multiplied by before it was quantized.
struct Prescaling {
  std::span<const float> columns{};  // Divisors. Empty: none.
  float doubt = 0;                   // How far off they may be, as a share.
  bool free_rows = false;            // Each row has a factor too, which is to be found.
};

struct RoundingFit {
  enum class Kind : std::uint8_t {
    kNone,
    kNearest,
    kCompensated,  // As by GPTQ, which pushes each column's errors onto those that are left.
  };

  Kind kind = Kind::kNone;
  std::optional<int64_t> stray_line{};  // The first that is not rounded to the nearest levels.
  std::vector<float> row_factors{};
  float row_doubt = 0;

  explicit operator bool() const { return kind != Kind::kNone; }
};

RoundingFit fit_rounding(const MatrixAt& rounded, const Quantized& way, const MatrixAt& exact,
                         const Prescaling& prescaling = {});

// Whether some values give each of two matrices when they are quantized in its way.
bool have_one_origin(const std::array<MatrixAt, 2>& matrices,
                     const std::array<const Quantized*, 2>& ways);

}  // namespace reloom

#include "adapters/magnitudes.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <numeric>

namespace reloom {

float scale_to(float length, double squares) {
  return squares == 0 ? 0 : static_cast<float>(length / std::sqrt(squares));
}

void set_length(std::span<float> line, float length) {
  // Several sums, so that no addition waits for the one before.
  std::array<double, 16> sums{};
  add_squares(line, sums);
  const float scale = scale_to(length, std::accumulate(sums.begin(), sums.end(), 0.0));
  for (float& value : line) value *= scale;
}

void add_squares(std::span<const float> lines, std::span<double> sums) {
  for (size_t first = 0; first < lines.size(); first += sums.size()) {
    const size_t count = std::min(sums.size(), lines.size() - first);
    for (size_t index = 0; index < count; ++index) {
      const double value = lines[first + index];
      sums[index] += value * value;
    }
  }
}

}  // namespace reloom

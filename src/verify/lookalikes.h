#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "verify/statistics.h"

namespace reloom {

// Finds which of many samples resemble another, without trying each. It hashes by the signs of
// random projections, on which two samples agree the more often the better they correlate.
class Lookalikes {
 public:
  // A search among this many or fewer returns them all, and none returns more.
  static constexpr size_t kMostFound = 16;

  explicit Lookalikes(std::span<const Sample> samples);

  // The likeliest samples' numbers. One that correlates at 0.75 is missed less than once in a
  // hundred times, and one at 0.9 next to never, unless a crowd of others is as close. A search
  // that is not `thorough` takes as long among any number, and is that sure only from about 0.95.
  [[nodiscard]] std::vector<size_t> find(const Sample& sample, bool thorough = true);

  // About how much it holds.
  static std::int64_t bytes_for(std::int64_t samples);

 private:
  static constexpr size_t kProjections = 512;
  using Signs = std::array<std::uint8_t, kProjections>;

  // The samples, in the order of their keys.
  struct Table {
    std::vector<std::uint16_t> projections;  // Those whose signs make the key.
    std::vector<std::uint32_t> starts;       // By key.
    std::vector<std::uint32_t> samples;

    [[nodiscard]] size_t key(const Signs& signs) const;
  };

  [[nodiscard]] Signs project(const Sample& sample) const;

  std::array<float, kProjections> flips_{};
  std::vector<Table> tables_;
  std::vector<std::uint16_t> votes_;  // By sample. All zero between searches.
};

}  // namespace reloom

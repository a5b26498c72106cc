#include "verify/lookalikes.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <iterator>
#include <numeric>
#include <random>

#include "base/stop_point.h"

namespace reloom {
namespace {

// Enough for about one sample to each key.
int key_bits(size_t samples) { return static_cast<int>(std::bit_width(samples - 1)); }

// At a correlation of 0.75, two signs agree 77 times in 100. Such a pair is to meet in ten tables.
size_t table_count(size_t samples) {
  constexpr double kMostTables = 256;
  if (samples <= Lookalikes::kMostFound) return 0;
  return static_cast<size_t>(std::min(10 / std::pow(0.77, key_bits(samples)), kMostTables));
}

}  // namespace

size_t Lookalikes::Table::key(const Signs& signs) const {
  size_t bits = 0;
  for (const std::uint16_t projection : projections) bits = bits << 1 | signs[projection];
  return bits;
}

Lookalikes::Lookalikes(std::span<const Sample> samples)
    : tables_(table_count(samples.size())), votes_(samples.size()) {
  if (tables_.empty()) return;
  std::mt19937_64 random(0);
  for (float& flip : flips_) flip = random() % 2 == 0 ? 1 : -1;
  std::vector<Signs> signs;
  signs.reserve(samples.size());
  for (const Sample& sample : samples) signs.push_back(project(sample));

  const int bits = key_bits(samples.size());
  std::vector<size_t> keys(samples.size());
  for (Table& table : tables_) {
    stop_point();
    for (int bit = 0; bit < bits; ++bit) {
      table.projections.push_back(static_cast<std::uint16_t>(random() % kProjections));
    }
    table.starts.resize((size_t{1} << bits) + 1);
    for (size_t sample = 0; sample < keys.size(); ++sample) {
      keys[sample] = table.key(signs[sample]);
      ++table.starts[keys[sample]];
    }
    std::partial_sum(table.starts.begin(), table.starts.end(), table.starts.begin());
    // From another sample each time, since a search sees only the front of a crowd.
    table.samples.resize(keys.size());
    const size_t first = random() % keys.size();
    for (size_t step = 0; step < keys.size(); ++step) {
      const size_t sample = (first + step) % keys.size();
      table.samples[--table.starts[keys[sample]]] = static_cast<std::uint32_t>(sample);
    }
  }
}

// Random flips and a Hadamard transform give as many projections as values, in n log n steps.
Lookalikes::Signs Lookalikes::project(const Sample& sample) const {
  const std::span<const float> values = sample.values();
  const auto mean = static_cast<float>(sample.mean());
  std::array<float, kProjections> mixed{};
  for (size_t begin = 0; begin < kProjections; begin += values.size()) {
    for (size_t i = 0; i < std::min(values.size(), kProjections - begin); ++i) {
      mixed[begin + i] = (values[i] - mean) * flips_[begin + i];
    }
  }
  constexpr size_t kHalf = kProjections / 2;
  for (size_t done = 1; done < kProjections; done *= 2) {
    const std::array<float, kProjections> before = mixed;
    for (size_t i = 0; i < kHalf; ++i) {
      mixed[2 * i] = before[i] + before[i + kHalf];
      mixed[2 * i + 1] = before[i] - before[i + kHalf];
    }
  }
  Signs signs{};
  for (size_t i = 0; i < kProjections; ++i) signs[i] = mixed[i] > 0 ? 1 : 0;
  return signs;
}

std::vector<size_t> Lookalikes::find(const Sample& sample, bool thorough) {
  constexpr size_t kQuickTables = 24;
  std::vector<size_t> found;
  if (tables_.empty()) {
    found.resize(votes_.size());
    std::iota(found.begin(), found.end(), 0);
    return found;
  }
  const Signs signs = project(sample);
  const size_t count = thorough ? tables_.size() : std::min(tables_.size(), kQuickTables);
  for (const Table& table : std::span(tables_).first(count)) {
    const size_t key = table.key(signs);
    const size_t end = std::min<size_t>(table.starts[key + 1], table.starts[key] + kMostFound);
    for (size_t place = table.starts[key]; place < end; ++place) {
      if (votes_[table.samples[place]]++ == 0) found.push_back(table.samples[place]);
    }
  }
  // Most met it once, by chance.
  std::vector<size_t> likely;
  std::ranges::copy_if(found, std::back_inserter(likely),
                       [&](size_t number) { return votes_[number] > 1; });
  if (likely.size() > kMostFound) {
    std::ranges::nth_element(likely, likely.begin() + kMostFound, {},
                             [&](size_t number) { return std::pair(-votes_[number], number); });
    likely.resize(kMostFound);
  }
  for (const size_t number : found) votes_[number] = 0;
  return likely;
}

std::int64_t Lookalikes::bytes_for(std::int64_t samples) {
  const size_t tables = table_count(static_cast<size_t>(samples));
  return samples * static_cast<std::int64_t>(sizeof(Signs) + 3 * tables * sizeof(std::uint32_t));
}

}  // namespace reloom

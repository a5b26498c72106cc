#include "verify/opaque.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstring>
#include <functional>
#include <mutex>
#include <string>

#include "source/flat.h"
#include "verify/causes.h"

namespace reloom {
namespace {

constexpr int64_t kRunBytes = 256 * kKiB;

// Takes the number of a pair, the flat index of some values, and those on each side.
using Visit = std::function<void(size_t, int64_t, std::span<const Values>)>;

void scan_bytes(std::span<CheckedReader* const> readers, std::span<const ParameterPair> pairs,
                Runner& runner, const Visit& visit) {
  const Source& source = readers[0]->source();
  const auto dtype_of = [&](size_t pair) { return reading_dtype(source, pairs[pair].first); };
  std::vector<size_t> starts = {0};  // Of each pair's runs.
  for (size_t pair = 0; pair < pairs.size(); ++pair) {
    const int64_t bytes = source.model()[pairs[pair].first].values() * size_of(dtype_of(pair));
    starts.push_back(starts.back() + static_cast<size_t>(ceil_div(bytes, kRunBytes)));
    runner.expect(bytes);
  }
  const int count = runner.workers_for(std::ssize(readers) * (kRunBytes + Gatherer::kScratch));
  std::vector<std::vector<Worker>> workers;
  for (CheckedReader* reader : readers) workers.push_back(make_workers(count, *reader));
  runner.for_each(starts.back(), count, [&](size_t run, size_t thread) {
    const auto pair =
        static_cast<size_t>(std::ranges::upper_bound(starts, run) - starts.begin() - 1);
    const DType dtype = dtype_of(pair);
    const int64_t each = kRunBytes / size_of(dtype);
    const Range range = intersect({0, source.model()[pairs[pair].first].values()},
                                  {static_cast<int64_t>(run - starts[pair]) * each, each});
    std::array<Values, 2> sides;
    for (size_t side = 0; side < readers.size(); ++side) {
      Worker& worker = workers[side][thread];
      std::byte* data = worker.buffer.reserve(kRunBytes);
      gather_flat(worker, readers[side]->source().model(),
                  side == 0 ? pairs[pair].first : pairs[pair].second, range, dtype, data);
      sides[side] = {data, range.size, dtype};
    }
    visit(pair, range.begin, std::span(sides).first(readers.size()));
    runner.advance(range.size * size_of(dtype));
  });
  for (CheckedReader* reader : readers) reader->settle(&runner);
}

std::vector<ParameterPair> each_alone(std::span<const size_t> parameters) {
  std::vector<ParameterPair> pairs;
  for (const size_t parameter : parameters) pairs.push_back({parameter, parameter});
  return pairs;
}

template <typename Bits, typename Test>
int64_t count_elements(const Values& values, const Test& test) {
  int64_t count = 0;
  for (int64_t i = 0; i < values.count; ++i) {
    Bits bits{};
    std::memcpy(&bits, values.data + i * int64_t{sizeof bits}, sizeof bits);
    count += test(bits) ? 1 : 0;
  }
  return count;
}

int64_t count_nans(const Values& values) {
  using Byte = std::uint8_t;
  switch (values.dtype) {
    case DType::kF64:
      return count_elements<std::uint64_t>(
          values, [](std::uint64_t bits) { return bits << 1 > std::uint64_t{0x7FF} << 53; });
    case DType::kF8E4M3:
      return count_elements<Byte>(values, [](Byte bits) { return (bits & 0x7F) == 0x7F; });
    case DType::kF8E5M2:
      return count_elements<Byte>(values, [](Byte bits) { return (bits & 0x7F) > 0x7C; });
    case DType::kF8E8M0:
      return count_elements<Byte>(values, [](Byte bits) { return bits == 0xFF; });
    case DType::kF8E4M3Fnuz:
    case DType::kF8E5M2Fnuz:
      return count_elements<Byte>(values, [](Byte bits) { return bits == 0x80; });
    case DType::kC64:
      return count_elements<std::array<float, 2>>(
          values, [](const auto& parts) { return std::isnan(parts[0]) || std::isnan(parts[1]); });
    default:
      return 0;
  }
}

struct ByteTally {
  int64_t differing = 0;
  int64_t first = INT64_MAX;
  std::array<int64_t, 2> nans{};
  std::array<bool, 2> non_zero{};

  void add(const ByteTally& other) {
    differing += other.differing;
    first = std::min(first, other.first);
    for (size_t side = 0; side < 2; ++side) {
      nans[side] += other.nans[side];
      non_zero[side] = non_zero[side] || other.non_zero[side];
    }
  }
};

ByteTally tally_run(int64_t first, std::span<const Values> sides) {
  const auto size = static_cast<size_t>(size_of(sides[0].dtype));
  const size_t bytes = static_cast<size_t>(sides[0].count) * size;
  ByteTally tally;
  for (size_t side = 0; side < sides.size(); ++side) {
    tally.nans[side] = count_nans(sides[side]);
    tally.non_zero[side] = std::ranges::any_of(std::span(sides[side].data, bytes),
                                               [](std::byte byte) { return byte != std::byte{}; });
  }
  if (sides.size() == 1 || std::memcmp(sides[0].data, sides[1].data, bytes) == 0) return tally;
  for (size_t at = 0; at < bytes; at += size) {
    if (std::equal(sides[0].data + at, sides[0].data + at + size, sides[1].data + at)) continue;
    if (tally.differing++ == 0) tally.first = first + static_cast<int64_t>(at / size);
  }
  return tally;
}

std::vector<ByteTally> tally_all(std::span<CheckedReader* const> readers,
                                 std::span<const ParameterPair> pairs, Runner& runner) {
  std::vector<ByteTally> tallies(pairs.size());
  std::mutex mutex;
  scan_bytes(readers, pairs, runner,
             [&](size_t pair, int64_t first, std::span<const Values> sides) {
               const ByteTally tally = tally_run(first, sides);
               const std::scoped_lock lock(mutex);
               tallies[pair].add(tally);
             });
  return tallies;
}

}  // namespace

std::vector<size_t> opaque_parameters(const Source& source) {
  std::vector<size_t> found;
  for (size_t index = 0; index < source.model().parameters().size(); ++index) {
    if (source.flaws(index).missing.empty() && is_opaque(source, index)) found.push_back(index);
  }
  return found;
}

std::vector<Finding> check_opaque(CheckedReader& reader, std::span<const size_t> parameters,
                                  Runner& runner) {
  std::vector<Finding> findings;
  const std::array readers = {&reader};
  for (size_t index = 0;
       const ByteTally& tally : tally_all(readers, each_alone(parameters), runner)) {
    const Parameter& parameter = reader.source().model()[parameters[index++]];
    if (tally.nans[0] == 0) continue;
    findings.push_back({parameter.name, std::string(cause::kNonFinite),
                        fmt::format("{} of {} values {} NaN", tally.nans[0], parameter.values(),
                                    tally.nans[0] == 1 ? "is" : "are")});
  }
  return findings;
}

std::vector<Finding> compare_opaque(CheckedReader& first, CheckedReader& second,
                                    std::span<const ParameterPair> pairs, Runner& runner) {
  std::vector<Finding> findings;
  const std::array readers = {&first, &second};
  for (size_t index = 0; const ByteTally& tally : tally_all(readers, pairs, runner)) {
    const size_t own = pairs[index++].first;
    const Parameter& parameter = first.source().model()[own];
    const auto add = [&](std::string_view cause, std::string detail) {
      findings.push_back({parameter.name, std::string(cause), std::move(detail)});
    };
    if (tally.nans[0] + tally.nans[1] != 0) {
      add(cause::kNonFinite, fmt::format("NaN values: {} in the first, {} in the second",
                                         tally.nans[0], tally.nans[1]));
    } else if (tally.non_zero[0] != tally.non_zero[1]) {
      add(cause::kAllZero, fmt::format("in the {}", kSides[tally.non_zero[0] ? 1 : 0]));
    } else if (tally.differing != 0) {
      add(cause::kChanged,
          fmt::format("{} of {} {} values differ, the first at {}", tally.differing,
                      parameter.values(), name_of(reading_dtype(first.source(), own)),
                      describe_position(parameter.shape, tally.first)));
    }
  }
  return findings;
}

std::vector<std::uint64_t> digest_opaque(CheckedReader& reader, std::span<const size_t> parameters,
                                         Runner& runner) {
  std::vector<std::atomic<std::uint64_t>> digests(parameters.size());
  const std::array readers = {&reader};
  scan_bytes(readers, each_alone(parameters), runner,
             [&](size_t pair, int64_t first, std::span<const Values> sides) {
               const auto index = static_cast<std::uint64_t>(first);
               const auto [even, odd] = hash_values(sides[0], {{index, index + 1}, 2});
               digests[pair] += even + odd;
             });
  return {digests.begin(), digests.end()};
}

}  // namespace reloom

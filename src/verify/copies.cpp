#include "verify/copies.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>

#include "base/stop_point.h"
#include "base/text.h"
#include "verify/matching.h"
#include "verify/probe.h"
#include "verify/tiles.h"

namespace reloom {
namespace {

using std::uint64_t;

// A stretch of one stored line, which takes one read.
std::vector<Element> short_line(const Source& source, size_t parameter) {
  constexpr int64_t kLength = 64;
  const auto& size = source.model()[parameter].size;
  const bool transposed = source.storage(parameter).transposed;
  std::vector<Element> elements;
  for (int64_t i = 0; i < std::min(size[transposed ? kRow : kColumn], kLength); ++i) {
    elements.push_back({parameter, transposed ? i : 0, transposed ? 0 : i});
  }
  return elements;
}

// Empty if every value is zero. It holds only among the experts of one parameter, which are tiled
// alike.
std::optional<uint64_t> digest_expert(const Source& source, size_t parameter, int64_t expert,
                                      int64_t memory, Worker& worker) {
  const Tiling tiling(source, source, {parameter, parameter}, expert, memory);
  uint64_t digest = 0;
  uint64_t index = 0;
  bool non_zero = false;
  for (size_t number = 0; number < tiling.size(); ++number) {
    stop_point();
    const Tile tile = tiling.tile(number);
    const Values values =
        LoadedTile(tile, 0, worker.gatherer, worker.buffer).values(tile.stretches().front());
    for (const uint64_t sum : hash_values(values, {{index, index + 1}, 2})) digest += sum;
    for (const Census& census : count_values(values)) non_zero |= census.non_zero != 0;
    index += static_cast<uint64_t>(values.count);
  }
  return non_zero ? std::optional(digest) : std::nullopt;
}

Copies copies_in(const Source& source, size_t parameter, int64_t memory, Worker& worker) {
  const int64_t experts = source.model()[parameter].size[kExpert];
  const Probe probe(source, short_line(source, parameter));
  std::map<std::vector<float>, std::vector<int64_t>> by_line;
  for (int64_t expert = 0; expert < experts; ++expert) {
    by_line[probe.read(expert, worker)].push_back(expert);
  }
  std::vector<int64_t> original(static_cast<size_t>(experts));
  std::iota(original.begin(), original.end(), 0);
  bool any = false;
  for (const auto& [line, group] : by_line) {
    if (group.size() == 1) continue;
    std::map<uint64_t, int64_t> by_digest;
    for (const int64_t expert : group) {
      const auto digest = digest_expert(source, parameter, expert, memory, worker);
      if (!digest) continue;
      const auto [entry, is_new] = by_digest.try_emplace(*digest, expert);
      original[static_cast<size_t>(expert)] = entry->second;
      any |= !is_new;
    }
  }
  return any ? Copies{std::move(original)} : Copies{};
}

// Whether one rank's experts are all much closer to their counterparts than any other expert is.
bool has_one_true_rank(size_t local, std::span<const ExpertDifference> experts) {
  const auto gap = [&](size_t expert) { return 1 - experts[expert].correlation(); };
  std::vector<size_t> order(experts.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, gap);
  const auto is_of_closest_rank = [&](size_t expert) { return expert / local == order[0] / local; };
  return std::ranges::all_of(std::span(order).first(local), is_of_closest_rank) &&
         4 * gap(order[local - 1]) < gap(order[local]);
}

}  // namespace

int64_t Copies::period() const {
  const int64_t count = std::ssize(original);
  const int64_t distinct = any() ? std::ranges::max(original) + 1 : 0;
  if (distinct == count || count % distinct != 0) return 0;
  for (int64_t expert = 0; expert < count; ++expert) {
    if (original[static_cast<size_t>(expert)] != expert % distinct) return 0;
  }
  return distinct;
}

std::string Copies::describe() const {
  std::vector<int64_t> copies;
  std::vector<int64_t> originals;
  for (int64_t expert = 0; const int64_t first : original) {
    if (first != expert) {
      copies.push_back(expert);
      originals.push_back(first);
    }
    ++expert;
  }
  std::ranges::sort(originals);
  originals.erase(std::unique(originals.begin(), originals.end()), originals.end());
  return fmt::format(
      "{} {} {} of expert{} {}{}", copies.size() > 1 ? "experts" : "expert", list_ranges(copies),
      copies.size() > 1 ? "are copies" : "is a copy", originals.size() > 1 ? "s" : "",
      list_ranges(originals),
      period() == 0
          ? ""
          : ", as when expert-parallel ranks save under local ids, or just after upcycling");
}

std::vector<Copies> find_copies(CheckedReader& reader, std::span<const size_t> parameters,
                                Runner& runner) {
  const Source& source = reader.source();
  std::vector<Copies> copies(source.model().parameters().size());
  const int count = runner.workers_for(Gatherer::kScratch + kMiB);
  std::vector<Worker> workers = make_workers(count, reader);
  runner.for_each(parameters.size(), count, [&](size_t index, size_t worker) {
    const size_t parameter = parameters[index];
    if (source.model()[parameter].is_expert_matrix() && source.flaws(parameter).missing.empty()) {
      copies[parameter] = copies_in(source, parameter, runner.memory(), workers[worker]);
    }
  });
  return copies;
}

bool overwrote_experts(const Copies& own, const Copies& other, const Difference& difference) {
  if (!own.any() || own == other || difference.experts.empty()) return false;
  // Of each set of copies: whether one is like its counterpart, and whether one is not.
  std::map<int64_t, std::array<bool, 2>> kinds;
  for (size_t expert = 0; expert < own.original.size(); ++expert) {
    const bool alike = difference.experts[expert].correlation() >= kLeastCorrelation;
    std::array<bool, 2>& seen = kinds[own.original[expert]];
    seen[alike ? 0 : 1] = true;
    if (seen[0] && seen[1]) return true;
  }
  // Where all experts resemble each other, only the pattern tells.
  const int64_t local = own.period();
  if (local < 2) return false;
  return (other.period() != 0 && other.period() < local) ||
         has_one_true_rank(static_cast<size_t>(local), difference.experts);
}

}  // namespace reloom

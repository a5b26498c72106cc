#include "verify/quantized.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "codecs/registry.h"
#include "verify/probe.h"

namespace reloom {
namespace {

Probe corner_of(const Source& source, size_t parameter) {
  const auto& size = source.model()[parameter].size;
  const int64_t columns = std::min(size[kColumn], Corners::kSize.columns);
  std::vector<Element> elements;
  for (int64_t i = 0; i < std::min(size[kRow], Corners::kSize.rows) * columns; ++i) {
    elements.push_back({parameter, i / columns, i % columns});
  }
  return {source, elements};
}

struct Candidate {
  CodecPtr codec;
  bool shown = false;  // By some expert's values, or because a side is stored in it.
};

// Every codec, in a side's own form where there is one.
std::vector<Candidate> candidates_for(const std::array<CodecPtr, 2>& stored) {
  std::vector<Candidate> candidates;
  for (const CodecPtr& codec : codecs()) {
    Candidate& candidate = candidates.emplace_back(Candidate{codec});
    for (const CodecPtr& own : stored) {
      if (own && own->name == codec->name) candidate = {own, true};
    }
  }
  return candidates;
}

}  // namespace

std::optional<std::string> find_quantization(CheckedReader& first, CheckedReader& second,
                                             const ParameterPair& pair,
                                             const Difference& difference, const Runner& runner) {
  const Parameter& parameter = first.source().model()[pair.first];
  if (!parameter.is_matrix()) return std::nullopt;
  std::vector<Candidate> candidates =
      candidates_for({first.source().storage(pair.first).origin.codec,
                      second.source().storage(pair.second).origin.codec});
  const std::array probes = {corner_of(first.source(), pair.first),
                             corner_of(second.source(), pair.second)};
  std::array workers = {Worker{Gatherer(first)}, Worker{Gatherer(second)}};
  for (int64_t expert = 0; expert < parameter.size[kExpert] && !candidates.empty(); ++expert) {
    runner.poll();
    const ExpertDifference& found = difference.experts[static_cast<size_t>(expert)];
    const Corners corners{
        .values = {probes[0].read(expert, workers[0]), probes[1].read(expert, workers[1])},
        .columns = parameter.size[kColumn],
        .per_expert = parameter.per_expert,
        .differs = found.differs,
        .correlation = found.correlation(),
        .lowest_correlation = found.lowest_correlation,
        .deviation = found.differs ? std::sqrt(found.moments.squares[0] / found.moments.count) : 0};
    for (auto& [codec, shown] : candidates) {
      const Codec::Evidence evidence = codec->weigh(corners);
      shown |= evidence == Codec::Evidence::kFor;
      if (evidence == Codec::Evidence::kAgainst) codec = nullptr;
    }
    std::erase_if(candidates, [](const Candidate& each) { return !each.codec; });
  }
  const auto shown = std::ranges::find_if(candidates, &Candidate::shown);
  return shown == candidates.end() ? std::nullopt : std::optional(shown->codec->precision);
}

}  // namespace reloom

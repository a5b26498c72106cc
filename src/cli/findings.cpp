#include "cli/findings.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "cli/output.h"
#include "models/tensor_names.h"
#include "verify/causes.h"

namespace reloom::cli {
namespace {

// In the order that they are printed.
enum class Severity : std::uint8_t { kFault, kUnexplained, kBenign };

Severity severity_of(const Finding& finding) {
  if (finding.cause == cause::kSetAside) return Severity::kBenign;
  if (finding.cause == cause::kExpertsAlike) return Severity::kUnexplained;
  if (finding.cause != cause::kChanged && finding.cause != cause::kRounded) return Severity::kFault;
  // A matrix that training cannot have made must not be lost among those that it did.
  for (const std::string_view doubt : {"no known arrangement fits", "are there twice"}) {
    if (finding.detail.find(doubt) != std::string::npos) return Severity::kUnexplained;
  }
  return Severity::kBenign;
}

// Findings of one cause, for each of these names in each of these layers.
struct Group {
  const Finding* first;
  Severity severity;
  std::vector<std::string> names;
  std::vector<std::int64_t> layers{};
  std::int64_t count = 0;

  [[nodiscard]] bool is_like(const Group& other) const {
    return first->cause == other.first->cause && severity == other.severity;
  }
};

// Splits "layers.3.experts.down", and a carried model's "h.3.ln_1.bias" as "h.N.ln_1.bias". A name
// outside the layers is left whole.
std::pair<std::optional<std::int64_t>, std::string> split_layer(const std::string& parameter) {
  const std::optional<LayerName> layer = split_at_layer(parameter);
  if (!layer) return {std::nullopt, parameter};
  if (layer->list == "layers.") return {layer->number, std::string(layer->rest.substr(1))};
  return {layer->number, fmt::format("{}N{}", layer->list, layer->rest)};
}

std::vector<Group> join_layers(std::span<const Finding> findings) {
  std::vector<Group> groups;
  for (const Finding& finding : findings) {
    const auto [layer, name] = split_layer(finding.parameter);
    const Group alone{&finding, severity_of(finding), {name}};
    const auto takes_it = [&](const Group& group) {
      return !group.layers.empty() && group.names == alone.names && group.is_like(alone);
    };
    const auto found = layer ? std::ranges::find_if(groups, takes_it) : groups.end();
    Group& group = found == groups.end() ? groups.emplace_back(alone) : *found;
    if (layer) group.layers.push_back(*layer);
    ++group.count;
  }
  return groups;
}

// Names share a line if they share their layers. Many benign ones do in any case, and lose them.
std::vector<Group> join_names(const std::vector<Group>& groups) {
  constexpr int kMostBenignNames = 3;
  std::vector<Group> joined;
  for (Group group : groups) {
    const auto is_like = [&](const Group& other) { return group.is_like(other); };
    if (group.severity == Severity::kBenign &&
        std::ranges::count_if(groups, is_like) > kMostBenignNames) {
      group.layers.clear();
    }
    const auto found = std::ranges::find_if(
        joined, [&](const Group& other) { return is_like(other) && other.layers == group.layers; });
    // Each setting's detail holds its two values.
    if (found == joined.end() || group.first->cause == cause::kConfig) {
      joined.push_back(group);
    } else {
      found->names.push_back(group.names.front());
      found->count += group.count;
    }
  }
  return joined;
}

std::string describe(const Group& group) {
  const Finding& first = *group.first;
  const bool crowd = group.severity == Severity::kBenign && group.names.size() > 1;
  if (crowd && group.layers.empty()) {
    return fmt::format("{}: {} ({})", count_of(group.count, "parameter"), first.cause,
                       list_some(group.names));
  }
  std::string line = join(group.names, ", ");
  if (!group.layers.empty()) {
    line +=
        fmt::format(", layer{} {}", group.layers.size() > 1 ? "s" : "", list_ranges(group.layers));
  }
  line += ": " + first.cause;
  if (first.detail.empty()) return line;
  std::string example;
  if (group.names.size() > 1) {
    example = first.parameter + ": ";
  } else if (group.layers.size() > 1) {
    example = fmt::format("layer {}: ", group.layers.front());
  }
  return fmt::format("{} ({}{})", line, example, first.detail);
}

// JSON has no infinity, and its null would pass a test such as jq's `.max_kl < 0.01`.
double finite(double distance) {
  return std::isfinite(distance) ? distance : std::numeric_limits<double>::max();
}

Json logits_json(const LogitsReport& logits) {
  return {{"max_kl", finite(logits.max_kl)},
          {"mean_kl", finite(logits.mean_kl)},
          {"max_abs", finite(logits.max_abs)},
          {"top1_agreement", logits.top1_agreement},
          {"tokens", logits.tokens},
          {"max_kl_allowed", logits.max_kl_allowed},
          {"first_difference",
           logits.first_difference.empty() ? Json() : Json(logits.first_difference)}};
}

}  // namespace

bool is_fault_of_arrangement(const Finding& finding) {
  constexpr std::array kCauses = {
      cause::kTransposed,   cause::kGateUpSwapped, cause::kGateUpInterleave, cause::kQkvOrder,
      cause::kSectionOrder, cause::kNormOffByOne,  cause::kExpertsPermuted,  cause::kNibbleOrder,
      cause::kPackingOrder, cause::kScaleInverted};
  return std::ranges::find(kCauses, finding.cause) != kCauses.end();
}

std::vector<std::string> summarise(std::span<const Finding> findings) {
  std::vector<Group> groups = join_names(join_layers(findings));
  std::ranges::stable_sort(groups, {}, &Group::severity);
  std::vector<std::string> lines(groups.size());
  std::ranges::transform(groups, lines.begin(), describe);
  return lines;
}

std::string verdict_json(const Verdict& verdict) {
  Json findings = Json::array();
  for (const Finding& finding : verdict.findings) {
    findings.push_back(
        {{"parameter", finding.parameter}, {"cause", finding.cause}, {"detail", finding.detail}});
  }
  return json_text({{"same", verdict.same},
                    {"findings", findings},
                    {"logits", verdict.logits ? logits_json(*verdict.logits) : Json()}});
}

}  // namespace reloom::cli

#include "cli/comparing.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"

namespace reloom::cli {
namespace {

struct Group {
  std::string name;
  const Finding* first;
  std::vector<std::int64_t> layers;
};

// Splits "layers.3.experts.down". A name outside the layers is left whole.
std::pair<std::optional<std::int64_t>, std::string> split_layer(const std::string& parameter) {
  constexpr std::string_view kPrefix = "layers.";
  const size_t dot = parameter.find('.', kPrefix.size());
  if (parameter.starts_with(kPrefix) && dot != std::string::npos) {
    const auto layer = parse_count(parameter.substr(kPrefix.size(), dot - kPrefix.size()));
    if (layer) return {layer, parameter.substr(dot + 1)};
  }
  return {std::nullopt, parameter};
}

// "0-3, 7".
std::string list_ranges(std::vector<std::int64_t> numbers) {
  std::ranges::sort(numbers);
  std::vector<std::string> ranges;
  for (size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] - numbers[last] <= 1) ++last;
    ranges.push_back(numbers[first] == numbers[last]
                         ? std::to_string(numbers[first])
                         : fmt::format("{}-{}", numbers[first], numbers[last]));
  }
  return join(ranges, ", ");
}

std::string describe(const Group& group) {
  const bool many = group.layers.size() > 1;
  std::string line = group.name;
  if (!group.layers.empty()) {
    line += fmt::format(", {} {}", many ? "layers" : "layer", list_ranges(group.layers));
  }
  line += ": " + group.first->cause;
  if (group.first->detail.empty()) return line;
  const std::string example = many ? fmt::format("layer {}: ", group.layers.front()) : "";
  return fmt::format("{} ({}{})", line, example, group.first->detail);
}

}  // namespace

Weights open_to_compare(const std::filesystem::path& path, const OpenOptions& options) {
  if (!options.config) return Weights::open(path, options);
  try {
    Weights alone = Weights::open(path, {.download = options.download});
    const auto layout = required_value<std::string>(parse_json(alone.describe()), "layout");
    if (layout != "megatron") return alone;
  } catch (const Error&) {
    // If the config is not what it lacked, the same error comes again below.
  }
  return Weights::open(path, options);
}

std::vector<std::string> summarise(std::span<const Finding> findings) {
  std::vector<Group> groups;
  std::map<std::pair<std::string, std::string>, size_t> layered;
  for (const Finding& finding : findings) {
    const auto [layer, name] = split_layer(finding.parameter);
    size_t index = groups.size();
    if (layer) index = layered.try_emplace({name, finding.cause}, index).first->second;
    if (index == groups.size()) groups.push_back({name, &finding, {}});
    if (layer) groups[index].layers.push_back(*layer);
  }
  std::vector<std::string> lines(groups.size());
  std::ranges::transform(groups, lines.begin(), describe);
  return lines;
}

}  // namespace reloom::cli

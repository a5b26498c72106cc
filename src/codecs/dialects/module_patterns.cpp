#include "codecs/dialects/module_patterns.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <set>
#include <string_view>
#include <unordered_set>
#include <utility>

#include "base/text.h"

namespace reloom {
namespace {

constexpr std::string_view kAnyNumber = R"(\d+)";
constexpr std::string_view kDot = R"(\.)";

using NameParts = std::span<const std::string_view>;

std::vector<std::string_view> parts_of_module(std::string_view name) {
  std::vector<std::string_view> parts;
  for (size_t dot = 0; (dot = name.find('.')) != std::string_view::npos;) {
    parts.push_back(name.substr(0, dot));
    name.remove_prefix(dot + 1);
  }
  parts.push_back(name);
  return parts;
}

// An expression for a run of a name's parts. Its numbers after the first stand for any.
struct Branch {
  void add(std::string_view part) {
    std::string& text = layer.empty() ? before : after;
    if (!before.empty() || !layer.empty()) text += kDot;
    if (parse_count(part)) {
      (layer.empty() ? layer : text) += layer.empty() ? part : kAnyNumber;
      return;
    }
    for (const char letter : part) {
      const auto code = static_cast<unsigned char>(letter);
      if (code < 128 && std::isalnum(code) == 0 && letter != '_') text += '\\';
      text += letter;
    }
  }

  [[nodiscard]] std::string in_its_layer() const { return before + layer + after; }
  [[nodiscard]] std::string in_any_layer() const {
    return layer.empty() ? before : before + std::string(kAnyNumber) + after;
  }

  std::string before;
  std::string layer;  // The first number, if there is one.
  std::string after;
};

// Of every run of parts in these names.
std::unordered_set<std::string> branches_in(std::span<const std::string> names) {
  std::unordered_set<std::string> found;
  std::unordered_set<std::string> seen;
  for (const std::string& name : names) {
    const std::vector<std::string_view> parts = parts_of_module(name);
    for (size_t first = 0; first < parts.size(); ++first) {
      const NameParts rest = NameParts(parts).subspan(first);
      Branch whole;
      for (const std::string_view part : rest) whole.add(part);
      // Most differ only in their expert.
      if (!seen.insert(whole.in_its_layer()).second) continue;
      Branch branch;
      for (const std::string_view part : rest) {
        branch.add(part);
        found.insert({branch.in_its_layer(), branch.in_any_layer()});
      }
    }
  }
  return found;
}

bool is_root(std::string_view part) {
  return part == "model" || part == "language_model" || part == "backbone";
}

std::string under_any_root(const std::string& branch) {
  return R"(re:(.*\.)?)" + branch + R"((\.|$))";
}

}  // namespace

std::vector<std::string> module_patterns(std::span<const std::string> wanted,
                                         std::span<const std::string> others) {
  const std::unordered_set<std::string> taken = branches_in(others);
  std::set<std::string> patterns;
  std::map<std::pair<std::string, std::string>, std::vector<std::string>> layers;
  const auto add_branch = [&](NameParts parts) {
    Branch branch;
    for (const std::string_view part : parts) {
      branch.add(part);
      if (!taken.contains(branch.in_any_layer())) {
        patterns.insert(under_any_root(branch.in_any_layer()));
        return true;
      }
      if (!taken.contains(branch.in_its_layer())) {
        layers[{branch.before, branch.after}].push_back(branch.layer);
        return true;
      }
    }
    return false;
  };
  for (const std::string& name : wanted) {
    const std::vector<std::string_view> parts = parts_of_module(name);
    const NameParts own(std::ranges::find_if_not(parts, is_root), parts.end());
    if (parts.size() == 1 || !add_branch(own)) patterns.insert(name);
  }
  for (auto& [around, numbers] : layers) {
    std::ranges::sort(numbers, {}, [](const std::string& text) { return *parse_count(text); });
    numbers.erase(std::unique(numbers.begin(), numbers.end()), numbers.end());
    patterns.insert(under_any_root(around.first + "(" + join(numbers, "|") + ")" + around.second));
  }
  return {patterns.begin(), patterns.end()};
}

}  // namespace reloom

#include "adapters/patterns.h"

#include <algorithm>
#include <cctype>
#include <set>
#include <string_view>
#include <utility>

namespace reloom {
namespace {

// Keys whose only special character is the dot. An exporter may list each expert's module, and
// these are too many to try one by one, so they are looked up by where their dots are.
class PlainKeys {
 public:
  static bool takes(std::string_view key) {
    return std::ranges::all_of(
        key, [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '.'; });
  }

  void add(std::string key, double value) {
    values_.emplace(key, value);
    std::ranges::replace_if(
        key, [](char c) { return c != '.'; }, '_');
    dots_.insert(std::move(key));
  }

  [[nodiscard]] std::vector<double> values_for(const std::string& name) const {
    std::vector<double> values;
    for (const std::string& dots : dots_) {
      if (dots.size() > name.size()) continue;
      const size_t start = name.size() - dots.size();
      if (start > 0 && name[start - 1] != '.') continue;
      std::string key = name.substr(start);
      for (size_t at = 0; at < key.size(); ++at) {
        if (dots[at] == '.') key[at] = '.';
      }
      const auto found = values_.find(key);
      if (found != values_.end() && std::ranges::count(values, found->second) == 0) {
        values.push_back(found->second);
      }
    }
    return values;
  }

 private:
  std::map<std::string, double> values_;
  std::set<std::string> dots_;
};

}  // namespace

NameTest match_whole(const std::string& pattern) {
  return python_expression(pattern, Matched::kWhole);
}

NameTest match_end(const std::string& pattern) {
  return python_expression(pattern, Matched::kLastParts);
}

Patterned match_patterns(const std::map<std::string, double>& patterns, double otherwise) {
  PlainKeys plain;
  std::vector<std::pair<NameTest, double>> expressions;
  for (const auto& [key, value] : patterns) {
    if (PlainKeys::takes(key)) {
      plain.add(key, value);
    } else {
      expressions.emplace_back(match_end(key), value);
    }
  }
  return [plain = std::move(plain), expressions = std::move(expressions),
          otherwise](const std::string& name) {
    std::vector<double> values = plain.values_for(name);
    for (const auto& [matches, value] : expressions) {
      if (std::ranges::count(values, value) == 0 && matches(name)) values.push_back(value);
    }
    if (values.empty()) values.push_back(otherwise);
    return values;
  };
}

}  // namespace reloom

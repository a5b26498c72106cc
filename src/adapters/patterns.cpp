#include "adapters/patterns.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <regex>

#include "base/error.h"

namespace reloom {
namespace {

// An exporter may list each expert's module by name, and these are too many to try one by one.
bool is_whole_name(std::string_view key) {
  const auto plain = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '.'; };
  return key.starts_with("model.layers.") && std::ranges::all_of(key, plain) &&
         key.find("..") == std::string_view::npos && !key.ends_with('.');
}

// Whether C++ would accept it and mean something else than Python does.
bool differs_from_python(std::string_view key) {
  for (size_t at = 0; at + 1 < key.size(); ++at) {
    if (key[at] != '\\') continue;
    const char escaped = key[++at];
    if (std::isalnum(static_cast<unsigned char>(escaped)) != 0 &&
        std::string_view("bBdDsSwW").find(escaped) == std::string_view::npos) {
      return true;
    }
  }
  return std::ranges::any_of(
      std::array{"[]", "[^]", "[:", "*+", "++", "?+", "}+"},
      [&](const char* sign) { return key.find(sign) != std::string_view::npos; });
}

// The library writes counted repeats out, and recurses once for each state that this makes.
bool is_too_large(const std::string& key) {
  constexpr double kLargest = 4000;
  auto size = static_cast<double>(key.size());
  double count = 0;
  bool in_braces = false;
  for (const char c : key) {
    in_braces = c == '{' || (in_braces && c != '}');
    const bool digit = in_braces && c >= '0' && c <= '9';
    if (!digit) size *= std::max(count, 1.0);
    count = digit ? 10 * count + (c - '0') : 0;
  }
  return size > kLargest;
}

// Backtracking could take for ever on a stranger's pattern.
#ifdef __GLIBCXX__
constexpr auto kSyntax = std::regex::ECMAScript | std::regex_constants::__polynomial;
#else
constexpr auto kSyntax = std::regex::ECMAScript;
#endif

std::regex compile(const std::string& key, std::string_view prefix = R"((.*\.)?)") {
  constexpr size_t kLongest = 1000;  // The library's parser recurses.
  std::string reason = "it is too long, or uses syntax that only Python has";
  if (key.size() <= kLongest && !is_too_large(key) && !differs_from_python(key)) {
    try {
      return std::regex(fmt::format("{}({})", prefix, key), kSyntax);
    } catch (const std::regex_error& error) {
      reason = error.what();
    }
  }
  fail("the pattern '{}' cannot be used ({}); name the modules in full instead",
       key.substr(0, kLongest), reason);
}

}  // namespace

NameTest match_whole(const std::string& pattern) {
  return [expression = compile(pattern, "")](const std::string& name) {
    return std::regex_match(name, expression);
  };
}

NameTest match_end(const std::string& pattern) {
  return [expression = compile(pattern)](const std::string& name) {
    return std::regex_match(name, expression);
  };
}

Patterned match_patterns(const std::map<std::string, double>& patterns, double otherwise) {
  std::map<std::string, double> names;
  std::vector<std::pair<std::regex, double>> expressions;
  for (const auto& [key, value] : patterns) {
    if (is_whole_name(key)) {
      names.emplace(key, value);
    } else {
      expressions.emplace_back(compile(key), value);
    }
  }
  return [names = std::move(names), expressions = std::move(expressions),
          otherwise](const std::string& name) {
    std::vector<double> values;
    if (const auto found = names.find(name); found != names.end()) values.push_back(found->second);
    for (const auto& [expression, value] : expressions) {
      if (std::ranges::count(values, value) == 0 && std::regex_match(name, expression)) {
        values.push_back(value);
      }
    }
    if (values.empty()) values.push_back(otherwise);
    return values;
  };
}

}  // namespace reloom

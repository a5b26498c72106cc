#include "adapters/patterns.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <memory>
#include <set>

#include "base/error.h"

namespace reloom {
namespace {

// For one name. Real patterns take a few thousand steps.
constexpr std::uint32_t kMostSteps = 1'000'000;
constexpr std::uint32_t kMostHeapKiB = 16 * 1024;

PCRE2_SPTR code_units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

std::string pcre2_reason(int code) {
  std::array<PCRE2_UCHAR, 256> reason{};
  pcre2_get_error_message(code, reason.data(), reason.size());
  return reinterpret_cast<const char*>(reason.data());
}

[[noreturn]] void refuse_pattern(std::string_view pattern, std::string_view reason) {
  fail("the pattern '{}' cannot be used ({}); name the modules in full instead",
       pattern.substr(0, 200), reason);
}

// Errors name `stated`, the part of the expression that the adapter's config has.
NameTest compile_expression(const std::string& expression, std::uint32_t anchors,
                            const std::string& stated) {
  int problem = 0;
  PCRE2_SIZE place = 0;
  const std::shared_ptr<pcre2_code> code(
      pcre2_compile(code_units(expression), expression.size(),
                    anchors | PCRE2_UTF | PCRE2_UCP | PCRE2_NEVER_BACKSLASH_C, &problem, &place,
                    nullptr),
      pcre2_code_free);
  if (!code) refuse_pattern(stated, pcre2_reason(problem));
  const std::shared_ptr<pcre2_match_context> limits(pcre2_match_context_create(nullptr),
                                                    pcre2_match_context_free);
  if (!limits) throw std::bad_alloc();
  pcre2_set_match_limit(limits.get(), kMostSteps);
  pcre2_set_heap_limit(limits.get(), kMostHeapKiB);
  return [code, limits, stated](const std::string& name) {
    const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> scratch(
        pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
    const int result =
        pcre2_match(code.get(), code_units(name), name.size(), 0, 0, scratch.get(), limits.get());
    if (result < PCRE2_ERROR_NOMATCH) {
      refuse_pattern(stated, fmt::format("{} on '{}'", pcre2_reason(result), name));
    }
    return result >= 0;
  };
}

// Both accept {,n}, {m, n} and [[:class:]], but read them differently.
const std::string& read_alike_by_python(const std::string& pattern) {
  if (compile_expression(R"(\{(,|[0-9,]*+[ \t])|:\])", 0, pattern)(pattern)) {
    refuse_pattern(pattern, "only Python reads {,n}, {m, n} and [[:class:]] as PEFT did");
  }
  return pattern;
}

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
  return compile_expression(read_alike_by_python(pattern), PCRE2_ANCHORED | PCRE2_ENDANCHORED,
                            pattern);
}

// PEFT's own groups, since a back-reference counts them.
NameTest match_end(const std::string& pattern) {
  return compile_expression(fmt::format(R"((.*\.)?({})$)", read_alike_by_python(pattern)),
                            PCRE2_ANCHORED, pattern);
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

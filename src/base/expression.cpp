#include "base/expression.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <memory>
#include <new>
#include <string_view>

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

// Errors name `stated`, the part of the expression that a config has.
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
    refuse_pattern(pattern, "only Python reads {,n}, {m, n} and [[:class:]] as they were meant");
  }
  return pattern;
}

}  // namespace

NameTest python_expression(const std::string& pattern, Matched matched) {
  const std::string& checked = read_alike_by_python(pattern);
  // PEFT's own groups, since a back-reference counts them.
  return compile_expression(
      matched == Matched::kLastParts ? fmt::format(R"((.*\.)?({})$)", checked) : checked,
      PCRE2_ANCHORED | (matched == Matched::kWhole ? PCRE2_ENDANCHORED : 0), pattern);
}

}  // namespace reloom

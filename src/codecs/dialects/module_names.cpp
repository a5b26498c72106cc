#include "codecs/dialects/module_names.h"

#include <fnmatch.h>

#include <algorithm>
#include <string_view>

#include "base/error.h"
#include "base/expression.h"
#include "base/json.h"
#include "codecs/dialects/settings.h"

namespace reloom {
namespace {

std::string_view without_root(std::string_view name) {
  for (size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.')) {
    if (!is_one_of(name.substr(0, dot), {"model", "language_model", "backbone"})) break;
    name.remove_prefix(dot + 1);
  }
  return name;
}

}  // namespace

void ModuleNames::add(const Json* list) {
  constexpr std::string_view kExpressionMark = "re:";
  if (list == nullptr) return;
  if (!list->is_array())
    fail("the modules that are left out are {}, not a list", json_brief(*list));
  for (const Json& entry : *list) {
    const auto text = json_as<std::string>(entry, "a module");
    if (text.starts_with(kExpressionMark)) {
      expressions_.push_back(
          python_expression(text.substr(kExpressionMark.size()), Matched::kStart));
    } else if (text.find('*') != std::string::npos) {
      wildcards_.push_back(fmt::format("*.{}", without_root(text)));
    } else {
      plain_.emplace(without_root(text));
    }
  }
}

bool ModuleNames::name(std::span<const std::string> spellings) const {
  return std::ranges::any_of(spellings, [&](const std::string& module) {
    return plain_.contains(without_root(module)) ||
           std::ranges::any_of(expressions_, [&](const auto& test) { return test(module); });
  });
}

bool ModuleNames::end(std::span<const std::string> spellings) const {
  for (const std::string& module : spellings) {
    const std::string dotted = "." + module;
    for (size_t dot = 0; dot != std::string::npos; dot = dotted.find('.', dot + 1)) {
      if (plain_.contains(dotted.substr(dot + 1))) return true;
    }
    const auto matches = [&](const std::string& pattern) {
      return fnmatch(pattern.c_str(), dotted.c_str(), 0) == 0;
    };
    if (std::ranges::any_of(wildcards_, matches)) return true;
  }
  return name(spellings);
}

}  // namespace reloom

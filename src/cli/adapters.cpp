#include "cli/adapters.h"

#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "cli/output.h"

namespace reloom::cli {
namespace {

std::string list_numbers(const Json& numbers) {
  std::vector<std::string> texts;
  texts.reserve(numbers.size());
  for (const Json& number : numbers) texts.push_back(fmt::format("{:.6g}", number.get<double>()));
  return list_some(texts);
}

}  // namespace

Adapter open_noting(const std::string& path, const Common& common, bool one_of_two) {
  Adapter adapter = Adapter::open(path, common.open);
  std::vector<std::string> notes = adapter.notes();
  for (std::string& note : notes) {
    if (one_of_two) note += fmt::format(" (in {})", path);
  }
  common.print_notes(notes);
  return adapter;
}

void print_adapter(const Adapter& adapter) {
  const Json facts = parse_json(adapter.describe());
  const auto names = [&](const char* key) {
    return join(facts.at(key).get<std::vector<std::string>>(), ", ");
  };
  for (const char* key : {"path", "layout", "family", "base"}) {
    print_row(key, facts.at(key).get<std::string>());
  }
  for (const auto& item : facts.at("updates").items()) {
    const Json& kind = item.value();
    print_row("update",
              fmt::format("{} ({}): rank {}, scale {}{}", item.key(), with_commas(kind.at("count")),
                          list_numbers(kind.at("ranks")), list_numbers(kind.at("scales")),
                          kind.at("dora").get<bool>() ? ", DoRA" : ""));
  }
  print_row("saved whole", names("saved"));
  for (const auto& item : facts.at("trained_tokens").items()) {
    print_row("trained", fmt::format("{} of {}", count_of(item.value(), "token"), item.key()));
  }
  print_row("companions", names("companions"));
  for (const auto& item : facts.at("refusals").items()) {
    print_row("--to " + item.key(),
              item.value().is_null() ? "yes" : "no: " + item.value().get<std::string>());
  }
}

}  // namespace reloom::cli

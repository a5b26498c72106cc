#include "checkpoint/custom_code.h"

#include <algorithm>
#include <sstream>
#include <vector>

#include "base/checked.h"
#include "base/json.h"
#include "base/text.h"
#include "checkpoint/file_kinds.h"
#include "checkpoint/folder.h"

namespace reloom {
namespace {

constexpr int64_t kLargestText = 256 * kMiB;

std::vector<std::string> words_of(std::string text) {
  std::ranges::replace_if(
      text, [](char c) { return c == ',' || c == '(' || c == ')' || c == '\\'; }, ' ');
  std::istringstream stream(text);
  std::vector<std::string> words;
  for (std::string word; stream >> word;) words.push_back(word);
  return words;
}

// Of one statement. `from a import b` gives a and a.b, since b may be a module.
void add_imported(const std::vector<std::string>& words, std::vector<std::string>& modules) {
  const bool from = words.size() > 3 && words[0] == "from" && words[2] == "import";
  if (!from && (words.empty() || words[0] != "import")) return;
  if (from) modules.push_back(words[1]);
  const std::string package = !from ? "" : words[1].ends_with('.') ? words[1] : words[1] + ".";
  for (size_t at = from ? 3 : 1; at < words.size(); ++at) {
    if (words[at] != "as" && words[at - 1] != "as") modules.push_back(package + words[at]);
  }
}

std::vector<std::string> imported_modules(const std::string& code) {
  std::vector<std::string> modules;
  std::istringstream lines(code);
  std::string statement;
  for (std::string line; std::getline(lines, line);) {
    const std::string_view text = trim(std::string_view{line}.substr(0, line.find('#')));
    if (statement.empty() && !text.starts_with("from ") && !text.starts_with("import ")) continue;
    (statement += ' ') += text;
    const bool open = std::ranges::count(statement, '(') > std::ranges::count(statement, ')');
    if (text.ends_with('\\') || (open && statement.find("import") != std::string::npos)) continue;
    std::istringstream parts(statement);
    for (std::string part; std::getline(parts, part, ';');) add_imported(words_of(part), modules);
    statement.clear();
  }
  return modules;
}

// Where the module and its packages would be, if `importer` imports it.
std::vector<std::string> places_of(const std::string& module, const std::string& importer) {
  const size_t dots = std::min(module.find_first_not_of('.'), module.size());
  std::string place = dots == 0 ? "" : importer;
  for (size_t level = 0; level < dots; ++level) {
    if (place.empty()) return {};
    place = std::string(folder_part(place.substr(0, place.size() - 1)));
  }
  std::vector<std::string> places = {place + "__init__.py"};
  std::istringstream parts(module.substr(dots));
  for (std::string part; std::getline(parts, part, '.');) {
    if (part.empty() || part.find_first_of(std::string_view("/\0", 2)) != std::string::npos) break;
    places.push_back(place + part + ".py");
    (place += part) += '/';
    places.push_back(place + "__init__.py");
  }
  if (dots == 0) places.erase(places.begin());
  return places;
}

// Each entry is "module.Class", or a list of those. "owner/name--module.Class" lies elsewhere.
std::vector<std::string> mapped_modules(const fs::path& file, const std::string& text) {
  if (text.find("auto_map") == std::string::npos) return {};
  const Json settings = in_context(file.string(), [&] { return parse_json(text); });
  const Json* map = find_value(settings, "auto_map");
  std::vector<std::string> modules;
  for (const Json& entry : map == nullptr ? Json::array() : map->flatten()) {
    if (!entry.is_string()) continue;
    const auto name = entry.get<std::string>();
    modules.push_back(name.substr(0, name.rfind('.')));
  }
  return modules;
}

// As in {"vocab_file": "words.bpe"}.
void add_named_files(std::string text, const std::set<std::string>& names,
                     std::set<std::string>& needed) {
  constexpr std::string_view kKeyEnd = "_file\":\"";
  std::erase(text, ' ');
  std::ranges::replace(text, '\'', '"');
  for (size_t at = text.find(kKeyEnd); at != std::string::npos; at = text.find(kKeyEnd, at)) {
    at += kKeyEnd.size();
    const std::string name = text.substr(at, text.find('"', at) - at);
    if (names.contains(name)) needed.insert(name);
  }
}

}  // namespace

std::set<std::string> files_of_custom_code(const fs::path& folder,
                                           const std::set<std::string>& names) {
  const FileStamps unrecorded;
  std::set<std::string> needed;
  std::vector<std::string> unread;
  const auto need = [&](const std::string& module, const std::string& importer) {
    for (const std::string& place : places_of(module, importer)) {
      if (is_file(folder / place) && needed.insert(place).second) unread.push_back(place);
    }
  };
  if (std::ranges::none_of(names, [](const auto& name) { return name.ends_with(".py"); }))
    return {};
  for (const std::string& name : names) {
    if (is_custom_code(name)) need(name.substr(0, name.rfind('.')), "");
    const bool settings =
        name == kConfigFile || (is_model_file(name) && name.ends_with(kConfigFile));
    if (!settings || !is_file(folder / name)) continue;
    const std::string text = read_file(folder / name, kLargestText);
    for (const std::string& module : mapped_modules(folder / name, text)) need(module, "");
  }
  while (!unread.empty()) {
    const std::string importer = std::move(unread.back());
    unread.pop_back();
    const std::string code = read_file(folder / importer, kLargestText);
    for (const std::string& module : imported_modules(code)) need(module, importer);
    if (importer.find("tokeniz") != std::string::npos) add_named_files(code, names, needed);
  }
  return needed;
}

}  // namespace reloom

#include "checkpoint/companions.h"

#include <algorithm>
#include <set>

#include "base/json.h"
#include "base/json_members.h"
#include "base/text.h"
#include "checkpoint/inventory.h"

namespace reloom {
namespace {

bool any_name(const Companions& companions, bool (*test)(std::string_view)) {
  return std::ranges::any_of(companions, [&](const auto& entry) { return test(entry.first); });
}

// The templates inside tokenizer_config.json, as the files that would hold them.
Companions inline_templates(const Companions& files) {
  const Json settings = read_settings(files, kTokenizerConfig);
  const Json* found = find_value(settings, "chat_template");
  if (found == nullptr) return {};
  const std::string& path = files.at(std::string(kTokenizerConfig))->name();
  const Json unnamed = Json::array({{{"name", "default"}, {"template", *found}}});
  Companions templates;
  in_context(path, [&] {
    for (const Json& entry : found->is_array() ? *found : unnamed) {
      const auto name = required_value<std::string>(entry, "name");
      const fs::path place = path_inside(kTemplatesFolder, name + ".jinja");
      templates[name == "default" ? "chat_template.jinja" : place.string()] =
          string_blob(path, required_value<std::string>(entry, "template"));
    }
  });
  return templates;
}

// Whether one is a file where the other has a folder.
bool clashes(const std::string& name, const Companions& companions) {
  for (size_t end = name.find('/'); end != std::string::npos; end = name.find('/', end + 1)) {
    if (companions.contains(name.substr(0, end))) return true;
  }
  const auto next = companions.lower_bound(name + "/");
  return next != companions.end() && next->first.starts_with(name + "/");
}

}  // namespace

void add_missing(Companions offered, Companions& companions) {
  if (has_tokenizer(companions)) {
    // Settings complete a bare vocabulary, but no other part of a second tokenizer fits.
    std::erase_if(offered, [](const auto& file) {
      return is_tokenizer_part(file.first) && file.first != kTokenizerConfig;
    });
  }
  std::erase_if(offered, [&](const auto& file) { return clashes(file.first, companions); });
  if (offered.empty()) return;
  if (!chat_templates(companions).empty()) {
    std::erase_if(offered, [](const auto& file) { return is_chat_template(file.first); });
  } else if (companions.contains(std::string(kTokenizerConfig)) &&
             !any_name(offered, is_chat_template)) {
    offered.merge(inline_templates(offered));
  }
  companions.merge(offered);
}

bool has_tokenizer(const Companions& companions) { return any_name(companions, is_vocabulary); }

Companions chat_templates(const Companions& companions) {
  Companions files = companions;
  std::erase_if(files, [](const auto& file) { return !is_chat_template(file.first); });
  return files.empty() ? inline_templates(companions) : files;
}

Json read_settings(const Companions& companions, std::string_view name) {
  const auto file = companions.find(std::string(name));
  if (file == companions.end()) return nullptr;
  const Blob& blob = *file->second;
  return in_context(blob.name(), [&] {
    constexpr int64_t kLargest = 256 * kMiB;
    if (blob.size() > kLargest) fail("it is over the limit of {}", format_size(kLargest));
    Json settings = parse_json(blob.read_string(0, blob.size()));
    if (!settings.is_object()) fail("expected an object, found {}", json_brief(settings));
    return settings;
  });
}

void add_companions(std::span<const fs::path> folders, Checkpoint& checkpoint,
                    const fs::path& as_stored) {
  std::vector<fs::path> elsewhere;
  for (const fs::path& input : checkpoint.inputs) elsewhere.push_back(input.lexically_normal());
  for (const fs::path& folder : folders) {
    if (!folder.empty())
      elsewhere.push_back(fs::absolute(folder / ".").lexically_normal().parent_path());
  }
  std::set<fs::path> seen;
  std::vector<fs::path> with_tokenizer;
  for (const fs::path& folder : folders) {
    if (!is_folder(folder) || !seen.insert(fs::canonical(folder)).second) continue;
    auto [offered, left_behind] = take_inventory(
        folder, elsewhere, is_folder(as_stored) && fs::equivalent(folder, as_stored));
    for (const auto& [name, blob] : offered)
      checkpoint.inputs.push_back(fs::absolute(blob->name()));
    for (std::string& phrase : left_behind) checkpoint.left_behind.push_back(std::move(phrase));
    if (has_tokenizer(offered)) with_tokenizer.push_back(folder);
    add_missing(std::move(offered), checkpoint.companions);
  }
  if (with_tokenizer.size() > 1) {
    checkpoint.notes.push_back(fmt::format("using the tokenizer in {}, and not the one in {}",
                                           with_tokenizer[0].string(), with_tokenizer[1].string()));
  }
}

Json added_tokens(const Companions& companions) {
  const auto file = companions.find("tokenizer.json");
  if (file == companions.end()) return nullptr;
  // The list comes first in the file, and the whole would take ten times its size to parse.
  const std::string start = file->second->read_string(0, std::min(file->second->size(), 4 * kMiB));
  const size_t list = start.find('[', start.find("\"added_tokens\""));
  if (list == std::string::npos) return nullptr;
  try {
    return parse_leading_json(std::string_view{start}.substr(list));
  } catch (const Error&) {
    return nullptr;
  }
}

int64_t highest_added_token(const Companions& companions) {
  int64_t highest = -1;
  for (const Json& token : added_tokens(companions)) {
    highest = std::max(highest, optional_value<int64_t>(token, "id").value_or(-1));
  }
  return highest;
}

}  // namespace reloom

#include "checkpoint/companions.h"

#include <algorithm>
#include <sstream>

#include "base/json.h"
#include "checkpoint/folder.h"
#include "checkpoint/hub.h"

namespace reloom {
namespace {

constexpr std::string_view kTemplatesFolder = "additional_chat_templates/";
constexpr std::string_view kTokenizerConfig = "tokenizer_config.json";

bool is_vocabulary(std::string_view name) {
  return name == "tokenizer.json" || name == "tokenizer.model" || name == "vocab.json" ||
         name == "tiktoken.model";
}

bool is_tokenizer_part(std::string_view name) {
  return is_vocabulary(name) || name == "tokenizer_config.json" || name == "merges.txt" ||
         name == "special_tokens_map.json" || name == "added_tokens.json";
}

bool is_chat_template(std::string_view name) {
  return name == "chat_template.jinja" || name == "chat_template.json" ||
         (name.starts_with(kTemplatesFolder) && name.ends_with(".jinja"));
}

// These files are copied as they are, so a link could smuggle any of the user's files into the
// output. One is followed only within the folder, into a store of blobs, or to a file of its name.
void check_link(const fs::path& folder, const fs::path& path) {
  std::error_code error;
  const fs::path target = fs::canonical(path, error);
  if (error) fail("cannot open {}: {}", path.string(), error.message());
  const bool in_store =
      is_hub_blob(target) || target.string().find("/.git/annex/objects/") != std::string::npos;
  if (!in_store && target.filename() != path.filename() &&
      !lies_within(target, fs::canonical(folder))) {
    fail("{} is a link that leads out of the checkpoint, to {}; replace it with a copy",
         path.string(), target.string());
  }
}

bool any_name(const Companions& companions, bool (*test)(std::string_view)) {
  return std::ranges::any_of(companions, [&](const auto& entry) { return test(entry.first); });
}

Companions files_in(const fs::path& folder) {
  std::vector<std::string> names = list_folder(folder);
  for (const std::string& name : list_folder(folder / kTemplatesFolder)) {
    names.push_back(std::string(kTemplatesFolder) + name);
  }
  Companions files;
  for (const std::string& name : names) {
    if (folder.empty() || !is_companion(name)) continue;
    check_link(folder, folder / name);
    files[name] = open_blob(folder / name);
  }
  return files;
}

// The templates inside tokenizer_config.json, as the files that would hold them.
Companions inline_templates(const Companions& files) {
  const auto file = files.find(std::string(kTokenizerConfig));
  if (file == files.end()) return {};
  const std::string& path = file->second->name();
  const Json settings = read_json_object(path);
  const Json* found = find_value(settings, "chat_template");
  if (found == nullptr) return {};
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

bool has_chat_template(const Companions& files) {
  return any_name(files, is_chat_template) || !inline_templates(files).empty();
}

void add_missing(Companions offered, Companions& companions) {
  if (has_tokenizer(companions)) {
    // Settings complete a bare vocabulary, but no other part of a second tokenizer fits.
    std::erase_if(offered, [](const auto& file) {
      return is_tokenizer_part(file.first) && file.first != kTokenizerConfig;
    });
  }
  if (offered.empty()) return;
  if (has_chat_template(companions)) {
    std::erase_if(offered, [](const auto& file) { return is_chat_template(file.first); });
  } else if (companions.contains(std::string(kTokenizerConfig)) &&
             !any_name(offered, is_chat_template)) {
    offered.merge(inline_templates(offered));
  }
  companions.merge(offered);
}

}  // namespace

bool is_custom_code(std::string_view name) {
  return name.ends_with(".py") && name.find('/') == std::string_view::npos &&
         (name.starts_with("tokenization_") || name.starts_with("configuration_") ||
          name.starts_with("modeling_"));
}

bool is_companion(std::string_view name) {
  return is_tokenizer_part(name) || is_chat_template(name) || is_custom_code(name) ||
         name == "generation_config.json";
}

bool has_tokenizer(const Companions& companions) { return any_name(companions, is_vocabulary); }

void add_companions(std::span<const fs::path> folders, Checkpoint& checkpoint) {
  std::vector<fs::path> with_tokenizer;
  for (const fs::path& folder : folders) {
    Companions offered = files_in(folder);
    for (const auto& [name, blob] : offered)
      checkpoint.inputs.push_back(fs::absolute(blob->name()));
    if (has_tokenizer(offered)) with_tokenizer.push_back(folder);
    add_missing(std::move(offered), checkpoint.companions);
  }
  if (with_tokenizer.size() > 1 && !fs::equivalent(with_tokenizer[0], with_tokenizer[1])) {
    checkpoint.notes.push_back(fmt::format("using the tokenizer in {}, and not the one in {}",
                                           with_tokenizer[0].string(), with_tokenizer[1].string()));
  }
}

int64_t highest_added_token(const Companions& companions) {
  const auto file = companions.find("tokenizer.json");
  if (file == companions.end()) return -1;
  // The list comes first in the file, and the whole would take ten times its size to parse.
  const std::string start = file->second->read_string(0, std::min(file->second->size(), 4 * kMiB));
  const size_t list = start.find('[', start.find("\"added_tokens\""));
  if (list == std::string::npos) return -1;
  Json tokens;
  try {
    std::istringstream(start.substr(list)) >> tokens;
  } catch (const Json::exception&) {
    return -1;
  }
  int64_t highest = -1;
  for (const Json& token : tokens) {
    highest = std::max(highest, optional_value<int64_t>(token, "id").value_or(-1));
  }
  return highest;
}

}  // namespace reloom

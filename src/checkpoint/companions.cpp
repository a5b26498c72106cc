#include "checkpoint/companions.h"

#include <algorithm>
#include <array>

#include "checkpoint/folder.h"

namespace reloom {
namespace {

constexpr std::string_view kTemplatesFolder = "additional_chat_templates";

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

// A config's `auto_map` names these. They are copied and never run.
bool is_custom_code(std::string_view name) {
  return name.ends_with(".py") &&
         (name.starts_with("tokenization_") || name.starts_with("configuration_") ||
          name.starts_with("modeling_"));
}

// These files are copied as they are, so a link could smuggle any of the user's files into the
// output. One is followed only within the folder, into a store of blobs, or to a file of its name.
void check_link(const fs::path& folder, const fs::path& path) {
  std::error_code error;
  const fs::path target = fs::canonical(path, error);
  if (error) fail("cannot open {}: {}", path.string(), error.message());
  const bool in_store = target.parent_path().filename() == "blobs" ||
                        target.string().find("/.git/annex/objects/") != std::string::npos;
  if (!in_store && target.filename() != path.filename() &&
      !lies_within(target, fs::canonical(folder))) {
    fail("{} is a link that leads out of the checkpoint, to {}; replace it with a copy",
         path.string(), target.string());
  }
}

bool any_name(const Companions& companions, bool (*test)(std::string_view)) {
  return std::ranges::any_of(companions, [&](const auto& entry) { return test(entry.first); });
}

bool has_chat_template(const Companions& companions) {
  if (any_name(companions, is_chat_template)) return true;
  const auto settings = companions.find("tokenizer_config.json");
  return settings != companions.end() &&
         read_file(settings->second, 256 * kMiB).find("\"chat_template\"") != std::string::npos;
}

}  // namespace

bool is_companion(std::string_view name) {
  return is_tokenizer_part(name) || is_chat_template(name) || is_custom_code(name) ||
         name == "generation_config.json";
}

bool has_tokenizer(const Companions& companions) { return any_name(companions, is_vocabulary); }

void add_companions(const fs::path& folder, Companions& companions) {
  std::vector<std::string> names = list_folder(folder);
  for (const std::string& name : list_folder(folder / kTemplatesFolder)) {
    names.push_back(fmt::format("{}/{}", kTemplatesFolder, name));
  }
  const bool have_tokenizer = has_tokenizer(companions);
  const bool have_template = !names.empty() && has_chat_template(companions);
  for (const std::string& name : names) {
    if (!is_companion(name) || companions.contains(name) ||
        (have_tokenizer && is_tokenizer_part(name)) || (have_template && is_chat_template(name))) {
      continue;
    }
    check_link(folder, folder / name);
    companions[name] = folder / name;
  }
}

}  // namespace reloom

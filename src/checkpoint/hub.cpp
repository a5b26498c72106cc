#include "checkpoint/hub.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>

#include "base/checked.h"
#include "base/json.h"
#include "base/text.h"
#include "checkpoint/folder.h"

namespace reloom {
namespace {

bool is_hub_name(std::string_view name) {
  const auto allowed = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.';
  };
  return !name.empty() && name.front() != '.' && std::ranges::all_of(name, allowed);
}

// As Python's os.path.expanduser.
std::string expand_user(const std::string& path) {
  if (!path.starts_with('~')) return path;
  const size_t end = std::min(path.find('/'), path.size());
  const std::string user = path.substr(1, end - 1);
  if (const char* home = std::getenv("HOME"); user.empty() && home != nullptr) {
    return home + path.substr(end);
  }
  passwd entry{};
  passwd* found = nullptr;
  std::vector<char> text(64 * kKiB);
  if (user.empty()) {
    ::getpwuid_r(::getuid(), &entry, text.data(), text.size(), &found);
  } else {
    ::getpwnam_r(user.c_str(), &entry, text.data(), text.size(), &found);
  }
  return found == nullptr ? path : found->pw_dir + path.substr(end);
}

// As Python's os.path.expandvars: $NAME and ${NAME}, which stay as they are if unset.
std::string expand_variables(std::string_view rest) {
  const auto in_name = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  std::string expanded;
  for (size_t at = rest.find('$'); at != std::string_view::npos; at = rest.find('$')) {
    expanded += rest.substr(0, at);
    rest.remove_prefix(at);
    const size_t brace = rest.starts_with("${") ? rest.find('}') : std::string_view::npos;
    const bool braced = brace != std::string_view::npos;
    const std::string name(
        rest.begin() + (braced ? 2 : 1),
        braced ? rest.begin() + brace : std::find_if_not(rest.begin() + 1, rest.end(), in_name));
    const size_t length = name.size() + (braced ? 3 : 1);
    const char* value = std::getenv(name.c_str());
    expanded += value == nullptr ? rest.substr(0, length) : value;
    rest.remove_prefix(length);
  }
  return expanded += rest;
}

// As huggingface_hub's constants.HF_HUB_CACHE.
fs::path hub_cache() {
  const auto setting = [](const char* variable, const std::string& otherwise) {
    const char* value = std::getenv(variable);
    return value == nullptr || *value == '\0' ? otherwise : value;
  };
  const auto expand = [](const std::string& path) { return expand_variables(expand_user(path)); };
  const std::string home =
      expand(setting("HF_HOME", setting("XDG_CACHE_HOME", "~/.cache") + "/huggingface"));
  return expand(setting("HF_HUB_CACHE", setting("HUGGINGFACE_HUB_CACHE", home + "/hub")));
}

}  // namespace

fs::path resolve_path_or_hub_id(const fs::path& path, const OpenOptions& options, bool weights) {
  if (is_file(path) || is_folder(path)) return path;
  const std::string text = path.string();
  const size_t at = text.find('@');
  const std::string repository = text.substr(0, at);
  const std::string revision = at == std::string::npos ? "main" : text.substr(at + 1);
  const size_t slash = repository.find('/');
  const std::string owner = repository.substr(0, slash);
  const std::string name = slash == std::string::npos ? "" : repository.substr(slash + 1);
  if (!is_hub_name(owner) || !is_hub_name(name) || revision.empty()) {
    fail("'{}' does not exist, or cannot be read", text);
  }
  if (options.download) return options.download(repository, revision, weights);

  const fs::path cached = hub_cache() / fmt::format("models--{}--{}", owner, name);
  const fs::path reference = path_inside(cached / "refs", revision);
  const std::string commit =
      is_file(reference) ? std::string(trim(read_file(reference, kKiB))) : revision;
  fs::path snapshot = path_inside(cached / "snapshots", commit);
  if (!is_folder(snapshot)) {
    fail(
        "'{}' does not exist, and is not in the hub cache at {}. If it is a hub id, fetch it with "
        "`hf download {}`, or use the pip-installed reloom, which downloads by itself",
        text, hub_cache().string(), repository);
  }
  return snapshot;
}

bool is_hub_snapshot(const fs::path& folder) {
  const fs::path above = fs::weakly_canonical(folder).parent_path();
  return above.filename() == "snapshots" &&
         above.parent_path().filename().string().starts_with("models--");
}

std::vector<std::string> unfetched_files(const fs::path& folder) {
  if (!is_hub_snapshot(folder)) return {};
  const fs::path snapshot = fs::canonical(folder);
  const fs::path tree =
      snapshot.parent_path().parent_path() / "trees" / (snapshot.filename().string() + ".json");
  if (!is_file(tree)) return {};
  const FileStamps unrecorded;
  const std::string text = read_file(tree, kGiB);
  Json listing;
  try {
    listing = parse_json(text);
  } catch (const Error&) {
    return {};  // The hub's client ignores a damaged one too.
  }
  const Json* files = find_value(listing, "files");
  if (files == nullptr || !files->is_object()) return {};
  std::vector<std::string> names;
  for (const auto& file : files->items()) {
    if (!is_present(path_inside(snapshot, file.key()))) names.push_back(file.key());
  }
  return names;
}

bool is_hub_blob(const fs::path& path) {
  const fs::path folder = path.parent_path();
  if (folder.filename() == "blobs") return true;
  // The shared store is blobs/<the hash's first two digits>/<hash>.
  constexpr size_t kHashDigits = 64;
  const std::string name = path.filename();
  return name.size() == kHashDigits &&
         name.find_first_not_of("0123456789abcdef") == std::string::npos &&
         folder.filename() == name.substr(0, 2) && folder.parent_path().filename() == "blobs";
}

}  // namespace reloom

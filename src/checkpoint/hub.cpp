#include "checkpoint/hub.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>

#include "base/checked.h"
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

// The first variable that is set decides, as in huggingface_hub.
fs::path hub_cache() {
  for (const auto& [variable, rest] : {std::pair{"HF_HUB_CACHE", ""},
                                       {"HUGGINGFACE_HUB_CACHE", ""},
                                       {"HF_HOME", "hub"},
                                       {"XDG_CACHE_HOME", "huggingface/hub"},
                                       {"HOME", ".cache/huggingface/hub"}}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return fs::path(value) / rest;
  }
  return {};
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

}  // namespace reloom

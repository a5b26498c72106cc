#include "checkpoint/folder.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace reloom {

std::vector<std::string> list_folder(const fs::path& path) {
  std::vector<std::string> names;
  if (!is_folder(path)) return names;
  std::error_code error;
  for (fs::directory_iterator entry(path, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    names.push_back(entry->path().filename().string());
  }
  if (error) fail("cannot list {}: {}", path.string(), error.message());
  std::ranges::sort(names);
  return names;
}

bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

bool lies_within(const fs::path& inner, const fs::path& outer) {
  return std::mismatch(outer.begin(), outer.end(), inner.begin(), inner.end()).first == outer.end();
}

std::optional<std::int64_t> numbered(std::string_view name, std::string_view prefix) {
  return name.starts_with(prefix) ? parse_count(name.substr(prefix.size())) : std::nullopt;
}

}  // namespace reloom

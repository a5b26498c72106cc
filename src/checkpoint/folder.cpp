#include "checkpoint/folder.h"

#include <algorithm>

#include "base/text.h"

namespace reloom {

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

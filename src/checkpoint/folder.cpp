#include "checkpoint/folder.h"

#include <algorithm>

#include "base/checked.h"
#include "base/text.h"

namespace reloom {

bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

bool is_lfs_pointer(const fs::path& path) {
  const auto identity = File::identity_of(path);
  if (!identity || identity->size > kKiB || !is_file(path)) return false;
  const FileStamps unrecorded;
  return read_file(path, kKiB).starts_with("version https://git-lfs");
}

bool lies_within(const fs::path& inner, const fs::path& outer) {
  return std::mismatch(outer.begin(), outer.end(), inner.begin(), inner.end()).first == outer.end();
}

std::optional<std::int64_t> numbered(std::string_view name, std::string_view prefix) {
  return name.starts_with(prefix) ? parse_count(name.substr(prefix.size())) : std::nullopt;
}

}  // namespace reloom

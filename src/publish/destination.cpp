#include "publish/destination.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "publish/access.h"
#include "publish/overwriting.h"

namespace reloom {
namespace {

bool is_mount_point(const fs::path& folder) {
  struct statx inner {};
  struct statx outer {};
  if (::statx(AT_FDCWD, folder.c_str(), 0, STATX_TYPE, &inner) != 0 ||
      ::statx(AT_FDCWD, folder.parent_path().c_str(), 0, STATX_TYPE, &outer) != 0) {
    return true;  // The way that works in either case.
  }
  // Only the attribute shows a bind mount, and only newer kernels set it.
  return (inner.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0 ||
         inner.stx_dev_major != outer.stx_dev_major || inner.stx_dev_minor != outer.stx_dev_minor;
}

// Whether the file, or any link on the way to it, is in `folder`.
bool passes_through(fs::path file, const fs::path& folder) {
  constexpr int kMostLinks = 40;
  for (int hop = 0; hop < kMostLinks; ++hop) {
    if (lies_within(fs::weakly_canonical(file.parent_path()), folder)) return true;
    if (!fs::is_symlink(file)) break;
    file = file.parent_path() / fs::read_symlink(file);
  }
  return false;
}

fs::path nearest_existing(fs::path path) {
  while (!is_present(path)) path = path.parent_path();
  return path;
}

}  // namespace

fs::path Destination::resolve(const fs::path& path) {
  if (path.empty()) fail("the destination's name is empty");
  const auto resolved = [](const fs::path& any) {
    const fs::path whole = fs::weakly_canonical(any);
    return whole.has_filename() ? whole : whole.parent_path();
  };
  fs::path place = resolved(fs::absolute(path));
  if (!fs::is_symlink(place)) return place;
  // A link dangles for the moment in which the folder that it leads to is replaced.
  fs::path target = resolved(place.parent_path() / fs::read_symlink(place));
  return is_folder(target.parent_path()) ? target : place;
}

Destination::Destination(const fs::path& path, bool overwrite, std::span<const fs::path> inputs,
                         const FolderPlan* plan)
    : path_(resolve(path)), overwrite_(overwrite), plan_(plan) {
  if (const fs::path existing = nearest_existing(path_); !is_folder(existing)) {
    fail("{} exists and is not a folder; choose another destination", existing.string());
  }
  const size_t entries = list_folder(path_).size();
  // There may be thousands, and each takes several calls to a file server.
  for (const fs::path& input : contents_of(path_).empty() ? inputs.first(0) : inputs) {
    if (passes_through(input, path_)) {
      fail("the destination {} exists and holds the source ({}); choose another destination",
           path_.string(), input.string());
    }
  }
  const bool holds_more = checkpoint_entries().size() < entries;
  std::error_code no_working_directory;
  in_place_ =
      is_folder(path_) && (is_mount_point(path_) || holds_more || !can_match_ownership(path_) ||
                           ::access(path_.parent_path().c_str(), W_OK) != 0 ||
                           fs::current_path(no_working_directory) == path_);
}

std::vector<std::string> Destination::checkpoint_entries() const {
  std::vector<std::string> entries = contents_of(path_);
  if (entries.empty()) return entries;
  if (!overwrite_) {
    fail("the destination {} already exists; choose another, or pass --overwrite to replace it",
         path_.string());
  }
  if (plan_ != nullptr) files_to_keep(path_, *plan_);
  return entries;
}

void Destination::hand_down_to(const fs::path& output, bool flush) const {
  if (!checkpoint_entries().empty()) {
    if (plan_ == nullptr) fail("{} cannot be replaced without a plan", path_.string());
    inherit_from(path_, *plan_, output, flush);
  }
  share_access_with(output);
}

void Destination::share_access_with(const fs::path& output) const {
  if (in_place_ || !is_folder(path_)) return;
  drop_acls(output);
  copy_access(path_, output);
}

void Destination::check_space(std::int64_t bytes) const {
  const fs::path folder = nearest_existing(path_);
  struct statvfs status {};
  // Some network and FUSE file systems report no size at all.
  if (::statvfs(folder.c_str(), &status) != 0 || status.f_blocks == 0) return;
  const double available =
      static_cast<double>(status.f_bavail) * static_cast<double>(status.f_frsize);
  if (available < static_cast<double>(bytes)) {
    fail(
        "not enough disk space: the output needs {}, and {} has {} free; free some space or "
        "choose another destination",
        format_size(bytes), folder.string(), format_size(static_cast<std::int64_t>(available)));
  }
}

}  // namespace reloom

#include "checkpoint/destination.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "checkpoint/companions.h"
#include "checkpoint/folder.h"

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

// Less what a file system or Reloom itself put there.
std::vector<std::string> contents(const fs::path& folder) {
  std::vector<std::string> names = list_folder(folder);
  std::erase_if(names, [](const std::string& name) {
    return name == "lost+found" || name.starts_with(kStagingPrefix);
  });
  return names;
}

void list_files(const fs::path& folder, const std::string& prefix,
                std::vector<std::string>& files) {
  constexpr size_t kLongestPath = 256;
  for (const std::string& name : contents(folder)) {
    const bool descend =
        is_folder(folder / name) && !fs::is_symlink(folder / name) && prefix.size() < kLongestPath;
    if (descend) {
      list_files(folder / name, prefix + name + "/", files);
    } else {
      files.push_back(prefix + name);
    }
  }
}

bool is_hf_setting(std::string_view name) { return name == kConfigFile || is_companion(name); }

bool is_carried(std::string_view name) {
  const std::string prefix = fmt::format("{}/", kCarriedFolder);
  return name.starts_with(prefix) && is_hf_setting(name.substr(prefix.size()));
}

bool is_safetensors_part(std::string_view name) {
  const bool weights = name == kSingleWeightsFile || name == kIndexFile ||
                       (name.starts_with("model-") && name.ends_with(".safetensors") &&
                        name.find('/') == std::string_view::npos);
  return weights || is_hf_setting(name) || is_carried(name);
}

// Only a starting point: any other iteration is the result of training.
bool is_megatron_part(std::string_view name, std::string_view iteration) {
  if (name == kTrackerFile || name == kTrainStateTrackerFile) return true;
  if (!name.starts_with(iteration)) return false;
  name.remove_prefix(iteration.size());
  return name == kDcpIndexFile || name == kMegatronMarkerFile || name == kCommonStateFile ||
         name == kRunConfigFile || name == "train_state.pt" || is_carried(name) ||
         (name.ends_with(".distcp") && name.find('/') == std::string_view::npos);
}

// The files that are not part of the one checkpoint in `folder`: all of them, if it holds none.
std::vector<std::string> foreign_files(const fs::path& folder) {
  std::vector<std::string> files;
  list_files(folder, "", files);
  if (is_present(folder / kTrackerFile)) {
    const char* iteration = is_present(folder / "release") ? "release/" : "iter_0000000/";
    std::erase_if(files,
                  [&](const std::string& name) { return is_megatron_part(name, iteration); });
  } else if (is_present(folder / kSingleWeightsFile) || is_present(folder / kIndexFile)) {
    std::erase_if(files, is_safetensors_part);
  }
  return files;
}

fs::path nearest_existing(fs::path path) {
  while (!is_present(path)) path = path.parent_path();
  return path;
}

}  // namespace

Destination::Destination(const fs::path& path, bool overwrite, std::span<const fs::path> inputs)
    : overwrite_(overwrite) {
  if (path.empty()) fail("the destination's name is empty");
  path_ = fs::weakly_canonical(fs::absolute(path));
  if (!path_.has_filename()) path_ = path_.parent_path();
  if (const fs::path existing = nearest_existing(path_); !is_folder(existing)) {
    fail("{} exists and is not a folder; choose another destination", existing.string());
  }
  for (const fs::path& input : inputs) {
    // Both where the file is and, if it is a link, where the link is.
    if (lies_within(fs::weakly_canonical(input), path_) ||
        lies_within(fs::weakly_canonical(input.parent_path()), path_)) {
      fail("the destination {} exists and holds the source ({}); choose another destination",
           path_.string(), input.string());
    }
  }
  (void)checkpoint_entries();
  std::error_code no_working_directory;
  in_place_ = is_folder(path_) && (is_mount_point(path_) || is_present(path_ / "lost+found") ||
                                   ::access(path_.parent_path().c_str(), W_OK) != 0 ||
                                   fs::current_path(no_working_directory) == path_);
}

std::vector<std::string> Destination::checkpoint_entries() const {
  std::vector<std::string> entries = contents(path_);
  if (entries.empty()) return entries;
  if (!overwrite_) {
    fail("the destination {} already exists; choose another, or pass --overwrite to replace it",
         path_.string());
  }
  if (const auto foreign = foreign_files(path_); !foreign.empty()) {
    fail(
        "--overwrite replaces one checkpoint and nothing else, but {} also holds {}; move them "
        "away or choose another destination",
        path_.string(), list_some(foreign));
  }
  return entries;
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

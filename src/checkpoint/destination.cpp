#include "checkpoint/destination.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/text.h"
#include "checkpoint/automodel_run.h"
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

bool is_numbered_shard(std::string_view name) {
  constexpr std::string_view kSuffix = ".safetensors";
  const size_t of = name.find("-of-");
  if (of == std::string_view::npos || !name.ends_with(kSuffix)) return false;
  name.remove_suffix(kSuffix.size());
  return numbered(name.substr(0, of), "model-") && numbered(name.substr(of), "-of-");
}

// Code belongs to a checkpoint only if the settings beside it name it.
bool is_stray_code(const fs::path& file) {
  if (!is_custom_code(file.filename().string())) return false;
  return std::ranges::none_of(
      std::array{"config.json", "tokenizer_config.json"}, [&](const char* name) {
        const fs::path settings = file.parent_path() / name;
        return is_file(settings) &&
               read_file(settings, 256 * kMiB).find(file.stem().string() + ".") !=
                   std::string::npos;
      });
}

bool is_safetensors_part(std::string_view name) {
  return name == kSingleWeightsFile || name == kIndexFile || is_numbered_shard(name) ||
         is_hf_setting(name) || is_carried(name);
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

// Only as one rank saves it: more ranks' files are the result of training.
bool is_automodel_part(std::string_view name) {
  const std::string shard = fmt::format("{}/shard-00001-", kAutomodelFolder);
  const std::string settings = fmt::format("{}/{}/", kAutomodelFolder, kAutomodelSettingsFolder);
  if (name.starts_with(shard)) return is_numbered_shard(name.substr(shard.size()));
  if (!name.starts_with(settings)) return false;
  name.remove_prefix(settings.size());
  return name == kAutomodelFileMap || is_hf_setting(name);
}

// The files that are not part of the one checkpoint in `folder`: all of them, if it holds none.
std::vector<std::string> foreign_files(const fs::path& folder) {
  std::vector<std::string> files;
  list_files(folder, "", files);
  const bool megatron = is_present(folder / kTrackerFile);
  const bool hf = is_present(folder / kSingleWeightsFile) || is_present(folder / kIndexFile);
  const char* iteration = is_present(folder / "release") ? "release/" : "iter_0000000/";
  std::erase_if(files, [&](const std::string& name) {
    if (is_stray_code(folder / name)) return false;
    if (megatron) return is_megatron_part(name, iteration);
    return hf ? is_safetensors_part(name) : is_automodel_part(name);
  });
  return files;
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
  for (const fs::path& input : contents(path_).empty() ? inputs.first(0) : inputs) {
    if (passes_through(input, path_)) {
      fail("the destination {} exists and holds the source ({}); choose another destination",
           path_.string(), input.string());
    }
  }
  const bool holds_more = checkpoint_entries().size() < entries;
  std::error_code no_working_directory;
  in_place_ = is_folder(path_) && (is_mount_point(path_) || holds_more ||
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

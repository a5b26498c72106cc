#include "publish/publishing.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <functional>

#include "base/checked.h"
#include "checkpoint/folder.h"
#include "containers/bytes.h"

namespace reloom {
namespace {

constexpr std::string_view kReplaced = "replaced";
// A folder that is not empty. It is moved into a destination that is filled in place, which fails
// while another stage's is there.
constexpr std::string_view kLock = "lock";
// The output's entries before they moved: each a digest, a name and a zero byte.
constexpr std::string_view kManifest = "manifest";

void move(const fs::path& from, const fs::path& to) {
  if (::rename(from.c_str(), to.c_str()) != 0)
    fail_system(fmt::format("move {} to", from.filename().string()), to);
}

void flush_folders(const fs::path& top) {
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(top)) {
    if (entry.is_directory()) flush_folder(entry.path());
  }
  flush_folder(top);
}

bool is_bookkeeping(const std::string& name) {
  return name.starts_with(kStagingPrefix) || name == "lost+found";
}

// Loaders look for these first.
bool marks_a_checkpoint(const std::string& name) {
  return name == kConfigFile || name == kTrackerFile || name == "adapter_config.json";
}

fs::path lock_in(const fs::path& destination) {
  return destination / fmt::format("{}publishing", kStagingPrefix);
}

void unlock(const fs::path& stage, const fs::path& destination) {
  if (!is_there(stage / kLock) && is_there(lock_in(destination)))
    move(lock_in(destination), stage / kLock);
}

using Manifest = std::vector<std::pair<std::string, std::uint32_t>>;

// In the order of moving. The file that marks a checkpoint leaves first and arrives last, so that
// nothing in between loads.
Manifest write_manifest(const fs::path& stage, bool flush) {
  std::vector<std::string> names = list_folder(output_of(stage));
  std::stable_partition(names.begin(), names.end(), std::not_fn(marks_a_checkpoint));
  Manifest manifest;
  std::string bytes;
  for (const std::string& name : names) {
    manifest.emplace_back(name, digest_of_files(output_of(stage) / name));
    append_little_endian(bytes, manifest.back().second, 4);
    bytes += name + '\0';
  }
  remove_file(stage / "draft");
  write_file(stage / "draft", bytes, true);  // Torn, it would leave no way back.
  move(stage / "draft", stage / kManifest);
  if (flush) flush_folder(stage);
  return manifest;
}

Manifest read_manifest(const fs::path& stage) {
  Manifest manifest;
  const std::string bytes = read_file(stage / kManifest, kGiB);
  for (ByteReader in(bytes, "the manifest"); !in.rest().empty(); in.take(1)) {
    const auto digest = static_cast<std::uint32_t>(in.number(4));
    manifest.emplace_back(in.take(in.rest().find('\0')), digest);
  }
  return manifest;
}

void move_entry(const std::string& name, const fs::path& from, const fs::path& to, bool flush) {
  if (is_there(to / name)) fail("{} is in the way", (to / name).string());
  const bool marks = flush && marks_a_checkpoint(name);
  if (marks) flush_folder(to);
  move(from / name, to / name);
  if (marks) flush_folder(from);
}

void swap_folders(const fs::path& stage, const Destination& destination) {
  // Onto an empty folder or none, rename is atomic. It fails if another run got there first.
  if (!destination.checkpoint_entries().empty()) move(destination.path(), stage / kReplaced);
  move(output_of(stage), destination.path());
}

void swap_entries(const fs::path& stage, const Destination& destination, const Manifest& manifest,
                  bool flush) {
  const fs::path& target = destination.path();
  const fs::path lock = lock_in(target);
  if (::rename((stage / kLock).c_str(), lock.c_str()) != 0) {
    if (errno != EEXIST && errno != ENOTEMPTY) fail_system("create", lock);
    fail("another run is publishing to {}; if none is, remove {}", target.string(), lock.string());
  }
  std::vector<std::string> earlier = destination.checkpoint_entries();
  std::stable_partition(earlier.begin(), earlier.end(), marks_a_checkpoint);
  if (!earlier.empty()) make_folder(stage / kReplaced);
  for (const std::string& name : earlier) move_entry(name, target, stage / kReplaced, flush);
  for (const auto& [name, digest] : manifest) move_entry(name, output_of(stage), target, flush);
  unlock(stage, target);
}

bool has_arrived(const Manifest::value_type& entry, const fs::path& destination) {
  return is_there(destination / entry.first) &&
         digest_of_files(destination / entry.first) == entry.second;
}

void restore_entries(const fs::path& stage, const fs::path& destination, bool flush) {
  std::vector<std::string> earlier = list_folder(stage / kReplaced);
  std::stable_partition(earlier.begin(), earlier.end(), std::not_fn(marks_a_checkpoint));
  if (!earlier.empty()) make_folder(destination);
  for (const std::string& name : earlier) move_entry(name, stage / kReplaced, destination, flush);
}

bool holds_nothing(const fs::path& destination) {
  return std::ranges::all_of(list_folder(destination), is_bookkeeping);
}

void swap_entries_back(const fs::path& stage, const fs::path& destination, bool flush) {
  for (const auto& entry : read_manifest(stage)) {
    if (is_there(output_of(stage) / entry.first) || !is_there(destination / entry.first)) continue;
    if (has_arrived(entry, destination)) {
      move_entry(entry.first, destination, output_of(stage), flush);
    } else if (is_there(stage / kReplaced)) {
      // Beside the earlier config, it might load.
      fail("{} has been changed since", (destination / entry.first).string());
    }
  }
  restore_entries(stage, destination, flush);
  if (::rmdir((stage / kReplaced).c_str()) != 0 && errno != ENOENT)
    fail_system("remove", stage / kReplaced);
  unlock(stage, destination);
}

}  // namespace

bool is_there(const fs::path& path) {
  struct stat status {};
  if (::lstat(path.c_str(), &status) == 0) return true;
  if (errno != ENOENT && errno != ENOTDIR) fail_system("examine", path);
  return false;
}

std::uint32_t digest_of_files(const fs::path& path) {
  struct stat status {};
  if (::lstat(path.c_str(), &status) != 0) fail_system("examine", path);
  if (!S_ISDIR(status.st_mode)) {
    return crc32_of(
        fmt::format("{} {} {}", status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec));
  }
  std::string all;
  for (const std::string& name : list_folder(path)) {
    if (is_bookkeeping(name)) continue;
    all += fmt::format("{}/{}/", name, digest_of_files(path / name));
  }
  return crc32_of(all);
}

fs::path output_of(const fs::path& stage) { return stage / "new"; }

void prepare_stage(const fs::path& stage, const Destination& destination) {
  for (const fs::path& folder : {output_of(stage), stage / kLock, stage / kLock / "held"})
    make_folder(folder);
  destination.share_access_with(output_of(stage));
}

void publish_stage(const fs::path& stage, const Destination& destination, bool flush) {
  if (flush) flush_folders(output_of(stage));
  const Manifest manifest = write_manifest(stage, flush);
  try {
    if (destination.in_place()) {
      swap_entries(stage, destination, manifest, flush);
    } else {
      swap_folders(stage, destination);
    }
  } catch (const Error&) {
    undo_publishing(stage, destination.path(), flush);
    throw;
  }
  if (flush) flush_folder(destination.home());
}

bool holds_replaced(const fs::path& stage) {
  return ::access((stage / kReplaced).c_str(), F_OK) == 0 || errno != ENOENT;
}

bool publishing_has_begun(const fs::path& stage) { return is_there(stage / kManifest); }

Publishing undo_publishing(const fs::path& stage, const fs::path& destination, bool flush) {
  if (!publishing_has_begun(stage)) return Publishing::kUndone;
  if (list_folder(output_of(stage)).empty()) {
    unlock(stage, destination);
    const auto arrived = [&](const auto& entry) { return has_arrived(entry, destination); };
    if (!std::ranges::all_of(read_manifest(stage), arrived)) {
      // The output may have been deleted before it ever arrived.
      if (holds_nothing(destination)) restore_entries(stage, destination, flush);
      return Publishing::kOvertaken;
    }
    for (const fs::path& folder : {destination, destination.parent_path()}) {
      if (flush) flush_folder(folder);
    }
    return Publishing::kComplete;
  }
  try {
    if (!is_there(stage / kLock)) {
      swap_entries_back(stage, destination, flush);
    } else if (is_there(stage / kReplaced)) {
      move(stage / kReplaced, destination);
    }
  } catch (const Error& error) {
    fail(
        "the writing of {} was interrupted, and what it held cannot be put back: {}. That is in "
        "the "
        "folder {} under {}; keep what you need, and remove the rest",
        destination.string(), error.what(), kReplaced, stage.parent_path().string());
  }
  remove_file(stage / kManifest);
  return Publishing::kUndone;
}

}  // namespace reloom

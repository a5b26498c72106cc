#include "checkpoint/publishing.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <functional>

#include "base/checked.h"
#include "checkpoint/folder.h"

namespace reloom {
namespace {

constexpr std::string_view kReplaced = "replaced";
// A folder that is not empty. It is moved into a destination that is filled in place, which fails
// while another stage's is there.
constexpr std::string_view kLock = "lock";
// The names in that destination that are to be replaced, each followed by a zero byte.
constexpr std::string_view kEarlier = "earlier";

// A failure to look must not pass for absence here.
bool is_there(const fs::path& path) {
  struct stat status {};
  if (::lstat(path.c_str(), &status) == 0) return true;
  if (errno != ENOENT) fail_system("examine", path);
  return false;
}

void move(const fs::path& from, const fs::path& to) {
  if (::rename(from.c_str(), to.c_str()) != 0) fail_system("move the output to", to);
}

// A folder that replaces another is as private, and shared with the same group.
void copy_access(const fs::path& from, const fs::path& to) {
  struct stat status {};
  if (::stat(from.c_str(), &status) != 0) return;
  mode_t mode = (status.st_mode & 07777) | S_IRWXU;
  if (::chown(to.c_str(), static_cast<uid_t>(-1), status.st_gid) != 0) mode &= ~mode_t{S_IRWXG};
  ::chmod(to.c_str(), mode);  // Where this fails, the file system has no modes to keep.
}

void flush_folders(const fs::path& top) {
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(top)) {
    if (entry.is_directory()) flush_folder(entry.path());
  }
  flush_folder(top);
}

// Loaders look for these first.
bool marks_a_checkpoint(const std::string& name) {
  return name == kConfigFile || name == kTrackerFile;
}

fs::path lock_in(const fs::path& destination) {
  return destination / fmt::format("{}publishing", kStagingPrefix);
}

void unlock(const fs::path& stage, const fs::path& destination) {
  if (!is_there(stage / kLock) && is_there(lock_in(destination)))
    move(lock_in(destination), stage / kLock);
}

void swap_folders(const fs::path& stage, const Destination& destination) {
  const fs::path& target = destination.path();
  // Onto an empty folder or none, rename is atomic. It fails if another run got there first.
  if (destination.checkpoint_entries().empty()) return move(output_of(stage), target);
  move(target, stage / kReplaced);
  try {
    move(output_of(stage), target);
  } catch (const Error&) {
    move(stage / kReplaced, target);
    throw;
  }
}

using Moves = std::vector<std::pair<fs::path, fs::path>>;

// From wherever it had come. The file that marks a checkpoint leaves first and arrives last, so
// that nothing in between loads.
void move_entries(const fs::path& stage, const fs::path& destination, bool flush, Moves& done) {
  const auto step = [&](const fs::path& from, const fs::path& to) {
    if (is_there(to)) fail("{} is in the way of the output; move it away", to.string());
    const bool marks = flush && marks_a_checkpoint(to.filename());
    if (marks) flush_folder(destination);
    move(from, to);
    done.emplace_back(from, to);
    if (marks) flush_folder(destination);
  };
  make_folder(stage / kReplaced);
  const std::string earlier = read_file(stage / kEarlier, kGiB);
  for (size_t at = 0; at < earlier.size();) {
    const std::string name = earlier.c_str() + at;
    at += name.size() + 1;
    if (!is_there(stage / kReplaced / name)) step(destination / name, stage / kReplaced / name);
  }
  std::vector<std::string> later = list_folder(output_of(stage));
  std::stable_partition(later.begin(), later.end(), std::not_fn(marks_a_checkpoint));
  for (const std::string& name : later) step(output_of(stage) / name, destination / name);
  if (::rmdir(output_of(stage).c_str()) != 0) fail_system("remove", output_of(stage));
}

void swap_entries(const fs::path& stage, const Destination& destination, bool flush) {
  const fs::path lock = lock_in(destination.path());
  if (::rename((stage / kLock).c_str(), lock.c_str()) != 0) {
    if (errno != EEXIST && errno != ENOTEMPTY) fail_system("create", lock);
    fail("another run is publishing to {}; if none is, remove {}", destination.path().string(),
         lock.string());
  }
  Moves done;
  try {
    std::vector<std::string> names = destination.checkpoint_entries();
    std::stable_partition(names.begin(), names.end(), marks_a_checkpoint);
    std::string earlier;
    for (const std::string& name : names) earlier += name + '\0';
    remove_file(stage / "draft");
    write_file(stage / "draft", earlier, flush);
    move(stage / "draft", stage / kEarlier);
    if (flush) flush_folder(stage);
    move_entries(stage, destination.path(), flush, done);
  } catch (const Error&) {
    for (; !done.empty(); done.pop_back()) move(done.back().second, done.back().first);
    if (::rmdir((stage / kReplaced).c_str()) != 0 && errno != ENOENT) throw;
    remove_file(stage / kEarlier);
    unlock(stage, destination.path());
    throw;
  }
  unlock(stage, destination.path());
}

}  // namespace

fs::path output_of(const fs::path& stage) { return stage / "new"; }

void prepare_stage(const fs::path& stage, const Destination& destination) {
  for (const fs::path& folder : {output_of(stage), stage / kLock, stage / kLock / "held"})
    make_folder(folder);
  if (!destination.in_place()) copy_access(destination.path(), output_of(stage));
}

void publish_stage(const fs::path& stage, const Destination& destination, bool flush) {
  if (flush) flush_folders(output_of(stage));
  if (destination.in_place()) {
    swap_entries(stage, destination, flush);
  } else {
    swap_folders(stage, destination);
  }
  if (flush) flush_folder(destination.home());
}

bool holds_replaced(const fs::path& stage) {
  return ::access((stage / kReplaced).c_str(), F_OK) == 0 || errno != ENOENT;
}

bool publishing_has_begun(const fs::path& stage) {
  return !is_there(output_of(stage)) || !is_there(stage / kLock) || is_there(stage / kReplaced) ||
         is_there(stage / kEarlier);
}

bool complete_publishing(const fs::path& stage, const fs::path& destination, bool flush) {
  const bool in_place = is_there(stage / kEarlier);
  if (is_there(output_of(stage))) {
    if (Moves done; in_place) {
      move_entries(stage, destination, flush, done);
    } else if (is_there(stage / kReplaced)) {
      move(output_of(stage), destination);
    }
  }
  unlock(stage, destination);
  if (is_there(output_of(stage))) return false;
  if (!is_there(stage)) fail("another run is publishing to {}", destination.string());
  if (flush) flush_folder(in_place ? destination : destination.parent_path());
  return true;
}

}  // namespace reloom

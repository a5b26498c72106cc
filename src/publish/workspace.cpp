#include "publish/workspace.h"

#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstdio>

#include "base/checked.h"
#include "checkpoint/folder.h"
#include "containers/bytes.h"
#include "publish/recipe.h"
#include "publish/run_name.h"

namespace reloom {
namespace {

// A stage's name is one of these and a run's.
constexpr std::string_view kOpen = "open.";
constexpr std::string_view kClaimed = "claimed.";
constexpr std::string_view kRunning = "running.";
constexpr std::string_view kRecipe = "recipe.json";
constexpr std::string_view kReleased = "claimed.by-none-";
constexpr const char* kReceipt = "user.reloom.receipt";
constexpr auto kQuietFor = std::chrono::seconds(60);

fs::path folder_inside(const fs::path& destination) {
  return destination / fmt::format("{}here", kStagingPrefix);
}

fs::path folder_beside(const fs::path& destination) {
  constexpr size_t kLongest = 200;
  std::string name = destination.filename();
  if (name.size() > kLongest) name = fmt::format("{:08x}", crc32_of(name));
  return destination.parent_path() / fmt::format("{}for-{}", kStagingPrefix, name);
}

// "running.3.of-8.<run>", or "running.all.<run>".
std::string running_prefix(const std::optional<Part>& part) {
  return part ? fmt::format("{}{}.of-{}.", kRunning, part->index, part->count)
              : fmt::format("{}all.", kRunning);
}

bool is_another_part(const std::string& mark, const std::optional<Part>& part) {
  return part && !mark.starts_with(running_prefix(part)) &&
         mark.find(fmt::format(".of-{}.", part->count)) != std::string::npos;
}

std::string_view run_in(std::string_view name) { return name.substr(name.rfind('.') + 1); }

bool changed_lately(const fs::path& path) {
  std::error_code error;
  const auto time = fs::last_write_time(path, error);
  return !error && std::chrono::abs(fs::file_time_type::clock::now() - time) < kQuietFor;
}

// Anyone could have made a folder of this name in a shared one such as /tmp. The owner is compared
// with a new folder's, since a file server may map ids.
void check_ours(const fs::path& folder) {
  struct stat theirs {};
  if (::lstat(folder.c_str(), &theirs) != 0) return;
  if (S_ISDIR(theirs.st_mode)) {
    if (theirs.st_uid == ::geteuid()) return;
    struct stat ours {};
    if (::lstat(PrivateFolder(folder.parent_path()).path().c_str(), &ours) == 0 &&
        ours.st_uid == theirs.st_uid) {
      return;
    }
  }
  fail("{} is another user's, or is no folder; remove it or choose another destination",
       folder.string());
}

}  // namespace

Workspace::Workspace(fs::path destination, std::string recipe, bool flush)
    : destination_(std::move(destination)),
      recipe_(std::move(recipe)),
      flush_(flush),
      run_(new_run_name()) {
  find();
}

Workspace::~Workspace() {
  if (stage_.empty()) return;
  if (!presence_.empty()) ::rmdir((stage_ / presence_).c_str());
  if (!claimed_) return;
  // This process may live on, and must not pass for one that is still publishing.
  try {
    rename_stage(std::string(publishing_has_begun(stage_) ? kReleased : kOpen) + run_);
  } catch (const std::exception&) {
    return;  // The next run does it.
  }
}

bool Workspace::find() {
  stage_.clear();
  for (const fs::path& folder : {folder_inside(destination_), folder_beside(destination_)}) {
    if (!is_there(folder)) continue;
    check_ours(folder);
    for (const std::string& name : list_folder(folder)) {
      if (!name.starts_with(kOpen) && !name.starts_with(kClaimed)) continue;
      folder_ = folder;
      stage_ = folder / name;
      return true;
    }
  }
  return false;
}

fs::path Workspace::output() const { return output_of(stage_); }

bool Workspace::exists() const { return !stage_.empty() && is_there(stage_); }

std::string Workspace::change() const {
  return recipe_change(is_there(stage_ / kRecipe) ? read_file(stage_ / kRecipe, kGiB) : "",
                       recipe_);
}

void Workspace::check_alone(const std::optional<Part>& part, bool discards) const {
  if (stage_.empty()) return;
  for (const std::string& mark : list_folder(stage_)) {
    if (!mark.starts_with(kRunning) || is_another_part(mark, part)) continue;
    const RunState state = state_of_run(run_in(mark));
    if (state == RunState::kAlive) {
      fail("another run is writing {}; wait for it, or choose another destination",
           destination_.string());
    }
    if (state == RunState::kGone || !discards) continue;
    const auto lately = [&](const std::string& name) { return changed_lately(journal() / name); };
    if (changed_lately(stage_ / mark) || lately(".") ||
        std::ranges::any_of(list_folder(journal()), lately)) {
      fail(
          "a run on another machine was writing {} within the last minute. If it has stopped, give "
          "--resume to go on with its work, or wait a minute to start afresh",
          destination_.string());
    }
  }
}

bool Workspace::rename_stage(const std::string& name) {
  const fs::path renamed = folder_ / name;
  if (::rename(stage_.c_str(), renamed.c_str()) != 0) {
    if (errno != ENOENT) fail_system("rename", stage_);
    // NFS may repeat a call whose answer was lost, and then report that the second one failed.
    if (!is_present(renamed)) return false;
  }
  stage_ = renamed;
  return true;
}

bool Workspace::claim() {
  claimed_ = rename_stage(std::string(kClaimed) + run_);
  if (claimed_ && flush_) flush_folder(folder_);
  return claimed_;
}

Publishing Workspace::recover() {
  remove_abandoned(destination_.parent_path());
  remove_abandoned(destination_);
  // A run that was killed as it cleaned up leaves an empty one.
  for (const fs::path& folder : {folder_inside(destination_), folder_beside(destination_)})
    ::rmdir(folder.c_str());
  const std::string name = stage_.filename();
  if (!name.starts_with(kClaimed)) return Publishing::kUndone;
  const RunState state = name.starts_with(kReleased) ? RunState::kGone : state_of_run(run_in(name));
  if (state == RunState::kUnknown && changed_lately(folder_)) {
    fail("a run on another machine began to publish {} within the last minute; wait for it",
         destination_.string());
  }
  if (state == RunState::kAlive || !claim())
    fail("another run is publishing to {}", destination_.string());
  const Publishing found = undo_publishing(stage_, destination_, flush_);
  if (found == Publishing::kUndone) claimed_ = !rename_stage(std::string(kOpen) + run_);
  return found;
}

std::string Workspace::receipt(const fs::path& output) const {
  return fmt::format("1 {:08x} {:08x}", crc32_of(recipe_), digest_of_files(output));
}

bool Workspace::was_published() const {
  std::array<char, 64> noted{};
  return ::getxattr(destination_.c_str(), kReceipt, noted.data(), noted.size() - 1) > 0 &&
         noted.data() == receipt(destination_);
}

bool Workspace::create(const Destination& destination, const std::optional<Part>& part) {
  if (!parents_) parents_.emplace(destination.home(), flush_);
  // It appears whole, and only where there is none or an empty one.
  PrivateFolder draft(destination.home());
  const std::string name = std::string(kOpen) + run_;
  const std::string presence = running_prefix(part) + run_;
  const fs::path stage = draft.path() / name;
  for (const fs::path& made : {stage, stage / journal().filename(), stage / presence})
    make_folder(made);
  prepare_stage(stage, destination);
  write_file(stage / kRecipe, recipe_, flush_);
  if (flush_) flush_folder(stage);
  const fs::path folder = (destination.in_place() ? folder_inside : folder_beside)(destination_);
  if (::rename(draft.path().c_str(), folder.c_str()) != 0 && errno != EEXIST &&
      errno != ENOTEMPTY && errno != ENOENT) {
    fail_system("create", folder);
  }
  if (!find()) fail("{} is in the way; remove it", folder.string());
  if (stage_ != folder / name) return false;
  presence_ = presence;
  return true;
}

void Workspace::enter(const std::optional<Part>& part) {
  presence_ = running_prefix(part) + run_;
  mark(presence_);
}

void Workspace::mark(const std::string& fact) const { make_folder(stage_ / fact); }

bool Workspace::is_marked(const std::string& fact) const { return is_present(stage_ / fact); }

bool Workspace::check_in(const Part& part) const {
  const std::string prefix = fmt::format("done.of-{}.", part.count);
  // Each marks before it looks, so the last one sees them all.
  mark(prefix + std::to_string(part.index));
  return part.count == std::ranges::count_if(list_folder(stage_), [&](const std::string& name) {
           return name.starts_with(prefix);
         });
}

void Workspace::publish(const Destination& destination) {
  destination.hand_down_to(output(), flush_);
  // Taken first, since others may change the destination as soon as it appears.
  const std::string noted = receipt(output());
  publish_stage(stage_, destination, flush_);
  if (flush_) ::setxattr(destination_.c_str(), kReceipt, noted.data(), noted.size(), 0);
}

void Workspace::remove(const Runner* runner) {
  if (stage_.empty()) return;
  const fs::path bin = folder_.parent_path() /
                       fmt::format("{}{}{}", kStagingPrefix, new_run_name(), kDiscardedSuffix);
  const bool moved = ::rename(stage_.c_str(), bin.c_str()) == 0;
  if (!moved && errno != ENOENT) fail_system("remove", stage_);
  ::rmdir(folder_.c_str());
  claimed_ = false;
  presence_.clear();
  stage_.clear();
  if (!moved) return;
  // One by one, since deleting a terabyte takes a while.
  std::error_code error;
  for (fs::recursive_directory_iterator entry(bin, error), end; !error && entry != end;
       entry.increment(error)) {
    if (runner != nullptr) runner->poll();
    ::unlink(entry->path().c_str());
  }
  fs::remove_all(bin, error);
  errno = error.value();
  if (error && errno != ENOENT) fail_system("remove", bin);
}

}  // namespace reloom

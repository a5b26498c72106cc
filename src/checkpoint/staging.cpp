#include "checkpoint/staging.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <functional>

#include "base/crc32.h"
#include "base/error.h"
#include "checkpoint/folder.h"

namespace reloom {
namespace {

constexpr std::string_view kOutputName = "new";
constexpr std::string_view kReplacedName = "replaced";

// Names the set of processes whose ids mean the same as ours.
std::string owner_prefix() {
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  std::error_code ignored;
  const std::string owner = host.data() + fs::read_symlink("/proc/self/ns/pid", ignored).string();
  return fmt::format("{}{:08x}-", kStagingPrefix,
                     crc32(std::as_bytes(std::span<const char>(owner))));
}

void remove_abandoned(const fs::path& parent) {
  if (::access(parent.c_str(), R_OK) != 0) return;
  const std::string prefix = owner_prefix();
  for (const std::string& name : list_folder(parent)) {
    const auto process = numbered(name.substr(0, name.rfind('-')), prefix);
    if (!process || *process > INT32_MAX) continue;
    // Signal 0 is never sent; it only asks whether the process exists.
    const bool gone = ::kill(static_cast<pid_t>(*process), 0) != 0 && errno == ESRCH;
    // A run killed while it swapped may hold the only copy of the earlier checkpoint.
    std::error_code ignored;
    if (gone && !is_present(parent / name / kReplacedName)) fs::remove_all(parent / name, ignored);
  }
}

bool make_folder(const fs::path& path) {
  if (::mkdir(path.c_str(), 0777) == 0) return true;
  if (errno != EEXIST) fail_system("create", path);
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

// Loaders look for these first.
bool marks_a_checkpoint(const std::string& name) {
  return name == kConfigFile || name == kTrackerFile;
}

}  // namespace

Staging::Staging(Destination destination, bool flush)
    : destination_(std::move(destination)), flush_(flush) {
  const fs::path& target = destination_.path();
  const fs::path parent = destination_.in_place() ? target : target.parent_path();
  try {
    fs::path folder;
    for (const fs::path& part : parent) {
      folder /= part;
      if (!is_folder(folder) && make_folder(folder)) made_parents_.push_back(folder);
    }
    remove_abandoned(parent);
    remove_abandoned(target);
    std::string name = parent / fmt::format("{}{}-XXXXXX", owner_prefix(), ::getpid());
    if (::mkdtemp(name.data()) == nullptr) fail_system("create a folder in", parent);
    work_ = name;
    output_ = work_ / kOutputName;
    replaced_ = work_ / kReplacedName;
    make_folder(output_);
    if (!destination_.in_place()) copy_access(target, output_);
  } catch (...) {
    clean_up();
    throw;
  }
}

Staging::~Staging() { clean_up(); }

void Staging::clean_up() noexcept {
  std::error_code ignored;
  if (!work_.empty()) {
    // If the earlier checkpoint could not be put back, it stays here.
    const bool holds_earlier =
        !published_ && fs::exists(replaced_, ignored) && !fs::is_empty(replaced_, ignored);
    fs::remove_all(holds_earlier ? output_ : work_, ignored);
  }
  for (; !published_ && !made_parents_.empty(); made_parents_.pop_back()) {
    ::rmdir(made_parents_.back().c_str());
  }
}

void Staging::make_folders_for(const fs::path& file) {
  fs::path folder = output_;
  for (const fs::path& part : file.parent_path()) {
    folder /= part;
    if (make_folder(folder)) subfolders_.push_back(folder);
  }
}

void Staging::publish() {
  if (flush_) {
    for (const fs::path& folder : subfolders_) flush_folder(folder);
    flush_folder(output_);
  }
  if (destination_.in_place()) {
    swap_entries();
  } else {
    swap_folders();
  }
  published_ = true;
  if (!flush_) return;
  flush_folder(work_.parent_path());
  for (const fs::path& folder : made_parents_) flush_folder(folder.parent_path());
}

void Staging::swap_folders() {
  const fs::path& target = destination_.path();
  // Onto an empty folder or none, rename is atomic. It fails if another run got there first.
  if (destination_.checkpoint_entries().empty()) return move(output_, target);
  move(target, replaced_);
  try {
    move(output_, target);
  } catch (const Error&) {
    move(replaced_, target);
    throw;
  }
}

// The file that marks a checkpoint leaves first and arrives last, so that nothing in between loads.
void Staging::swap_entries() {
  const fs::path& target = destination_.path();
  const fs::path claim = target / fmt::format("{}publishing", kStagingPrefix);
  if (!make_folder(claim)) {
    fail("another run is publishing to {}; if none is, remove {}", target.string(), claim.string());
  }
  std::vector<std::pair<fs::path, fs::path>> moves;
  size_t done = 0;
  try {
    std::vector<std::string> earlier = destination_.checkpoint_entries();
    std::stable_partition(earlier.begin(), earlier.end(), marks_a_checkpoint);
    if (!earlier.empty()) make_folder(replaced_);
    for (const std::string& name : earlier) moves.emplace_back(target / name, replaced_ / name);
    std::vector<std::string> later = list_folder(output_);
    std::stable_partition(later.begin(), later.end(), std::not_fn(marks_a_checkpoint));
    for (const std::string& name : later) moves.emplace_back(output_ / name, target / name);
    for (; done < moves.size(); ++done) move(moves[done].first, moves[done].second);
  } catch (const Error&) {
    while (done-- > 0) (void)::rename(moves[done].second.c_str(), moves[done].first.c_str());
    ::rmdir(claim.c_str());
    throw;
  }
  ::rmdir(claim.c_str());
}

}  // namespace reloom

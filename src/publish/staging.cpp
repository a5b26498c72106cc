#include "publish/staging.h"

#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "checkpoint/folder.h"
#include "publish/publishing.h"
#include "publish/run_name.h"

namespace reloom {

MadeFolders::MadeFolders(const fs::path& folder, bool flush) {
  if (is_folder(folder)) return;
  try {
    fs::path path;
    for (const fs::path& part : folder) {
      path /= part;
      if (is_folder(path) || !make_folder(path)) continue;
      made_.push_back(path);
      if (flush) flush_folder(path.parent_path());
    }
  } catch (...) {
    remove_empty();
    throw;
  }
}

void MadeFolders::remove_empty() noexcept {
  for (; !made_.empty(); made_.pop_back()) ::rmdir(made_.back().c_str());
}

PrivateFolder::PrivateFolder(const fs::path& parent)
    : path_(parent / (std::string(kStagingPrefix) + new_run_name())) {
  if (::mkdir(path_.c_str(), S_IRWXU) != 0) fail_system("create a folder in", parent);
}

PrivateFolder::~PrivateFolder() {
  std::error_code ignored;
  if (!path_.empty()) fs::remove_all(path_, ignored);
}

void remove_abandoned(const fs::path& parent) {
  if (::access(parent.c_str(), R_OK) != 0) return;
  for (const std::string& name : list_folder(parent)) {
    if (!name.starts_with(kStagingPrefix)) continue;
    const std::string run = name.substr(kStagingPrefix.size());
    const RunState state = state_of_run(run);
    // The work folder of a destination may have any name at all.
    const bool discarded = run.ends_with(kDiscardedSuffix) && !run.starts_with("for-");
    if (discarded ? state != RunState::kAlive
                  : state == RunState::kGone && !holds_replaced(parent / name)) {
      std::error_code ignored;
      fs::remove_all(parent / name, ignored);
    }
  }
}

Staging::Staging(Destination destination, bool flush)
    : destination_(std::move(destination)),
      flush_(flush),
      parents_(destination_.home(), flush),
      stage_(destination_.home()) {
  remove_abandoned(destination_.path().parent_path());
  remove_abandoned(destination_.path());
  prepare_stage(stage_.path(), destination_);
}

fs::path Staging::path() const { return output_of(stage_.path()); }

void Staging::publish() {
  destination_.hand_down_to(path(), flush_);
  try {
    publish_stage(stage_.path(), destination_, flush_);
  } catch (const Error&) {
    if (holds_replaced(stage_.path())) stage_.keep();
    throw;
  }
}

}  // namespace reloom

#include "publish/staged_file.h"

#include <algorithm>
#include <cstdio>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "publish/publishing.h"

namespace reloom {
namespace {

constexpr const char* kStagedName = "file";

void require_vacant(const fs::path& path) {
  if (is_there(path)) fail("{} exists; give --overwrite to replace it", path.string());
}

}  // namespace

fs::path file_destination(const fs::path& path, bool overwrite, std::span<const fs::path> inputs) {
  if (path.empty()) fail("the file to write has no name");
  if (is_folder(path) || !path.has_filename()) {
    fail("{} is a folder; give the name of a file to write", path.string());
  }
  fs::path resolved = fs::weakly_canonical(fs::absolute(path).parent_path()) / path.filename();
  if (!is_there(resolved)) return resolved;
  const auto is_it = [&](const fs::path& input) {
    std::error_code absent;
    return fs::equivalent(input, resolved, absent);
  };
  if (std::ranges::any_of(inputs, is_it)) fail("{} is one of the inputs", path.string());
  if (!is_file(resolved)) fail("{} is no regular file, so it is not replaced", path.string());
  if (!overwrite) require_vacant(resolved);
  return resolved;
}

StagedFile::StagedFile(fs::path destination, bool overwrite, bool flush)
    : destination_(std::move(destination)),
      overwrite_(overwrite),
      flush_(flush),
      parents_(destination_.parent_path(), flush),
      stage_(destination_.parent_path()),
      file_(File::create(stage_.path() / kStagedName)) {
  remove_abandoned(destination_.parent_path());
}

void StagedFile::publish() {
  if (flush_) file_.flush();
  file_.close();
  if (!overwrite_) require_vacant(destination_);
  if (std::rename((stage_.path() / kStagedName).c_str(), destination_.c_str()) != 0) {
    fail_system("write", destination_);
  }
  if (flush_) flush_folder(destination_.parent_path());
}

}  // namespace reloom

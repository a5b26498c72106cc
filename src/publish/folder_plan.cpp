#include "publish/folder_plan.h"

#include <set>
#include <utility>

#include "base/runner.h"

namespace reloom {
namespace {

void make_folders_for(const fs::path& file, fs::path folder) {
  for (const fs::path& part : file.parent_path()) make_folder(folder /= part);
}

void remove_all_but(const std::set<fs::path>& files, const fs::path& folder) {
  for (const std::string& name : list_folder(folder)) {
    const fs::path path = folder / name;
    if (files.contains(path)) continue;
    if (fs::is_directory(fs::symlink_status(path))) {
      remove_all_but(files, path);
      if (list_folder(path).empty()) fs::remove(path);
    } else if (!name.starts_with(".nfs")) {  // A file server's name for one that is being deleted.
      remove_file(path);
    }
  }
}

void copy_blob(const Blob& blob, const fs::path& path, bool flush, const Runner* runner) {
  File file = File::create(path);
  for (int64_t offset = 0; offset < blob.size(); offset += kMiB) {
    if (runner != nullptr) runner->poll();
    const std::string bytes = blob.read_string(offset, std::min(kMiB, blob.size() - offset));
    file.write(offset, std::as_bytes(std::span(bytes)));
  }
  if (flush) file.flush();
  file.close();
}

}  // namespace

void make_folders(const FolderPlan& plan, const fs::path& folder) {
  fs::path made;
  for (const PlannedFile& file : plan.weights) {
    const fs::path path = file.path;
    if (std::exchange(made, path.parent_path()) != path.parent_path())
      make_folders_for(path, folder);
  }
}

void write_small_files(const FolderPlan& plan, const fs::path& folder, bool flush,
                       const Runner* runner) {
  std::set<fs::path> weights;
  for (const PlannedFile& file : plan.weights) weights.insert(folder / file.path);
  remove_all_but(weights, folder);
  const auto place = [&](const std::string& name) {
    make_folders_for(name, folder);
    return folder / name;
  };
  for (const auto& [name, blob] : plan.copies) copy_blob(*blob, place(name), flush, runner);
  for (const auto& [name, content] : plan.small_files) write_file(place(name), content, flush);
}

}  // namespace reloom

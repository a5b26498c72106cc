#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>

#include "live/exchange.h"
#include "publish/folder_plan.h"
#include "publish/staging.h"
#include "reloom/reloom.h"

namespace reloom {

// A Hugging Face folder that several ranks write at once, on a shared file system. Each writes
// whole files, since network file systems do not keep two machines' writes to one file apart.
//
// One rank calls begin(). All call write() for each of their tensors, and finish(). Then the first
// calls publish(). If it is destroyed before that, the output is removed.
class SharedSave {
 public:
  // `owners` gives each tensor of the exchange's arrangement its rank. `release` is the one that
  // the exchange was made like, if any.
  SharedSave(std::shared_ptr<const Exchange> exchange, std::span<const int> owners,
             const SaveOptions& options, const Checkpoint* release = nullptr);

  // Returns the folder to write in.
  fs::path begin(const fs::path& destination);
  void write(const fs::path& folder, size_t tensor, std::span<const std::byte> bytes);
  // Throws unless this rank has written all its tensors. Files are flushed as they fill up.
  void finish(int rank) const;
  SaveReport publish();
  void abandon() { staging_.reset(); }

 private:
  struct OpenFile {
    int owner = 0;
    size_t tensors_left = 0;
    std::optional<File> file{};
  };

  std::shared_ptr<const Exchange> exchange_;
  Checkpoint checkpoint_;  // The exchange's, with the release's other files.
  SaveOptions options_;
  FolderPlan plan_;
  SaveReport report_;
  std::vector<OpenFile> files_;
  std::map<const OutputTensor*, std::pair<size_t, const Segment*>> unwritten_;
  std::unique_ptr<Staging> staging_;
};

}  // namespace reloom

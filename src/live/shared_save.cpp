#include "live/shared_save.h"

#include "checkpoint/companions.h"
#include "save/save.h"

namespace reloom {

SharedSave::SharedSave(std::shared_ptr<const Exchange> exchange, std::span<const int> owners,
                       const SaveOptions& options, const Checkpoint* release)
    : exchange_(std::move(exchange)), checkpoint_(exchange_->checkpoint()), options_(options) {
  if (release != nullptr) {
    add_missing(release->companions, checkpoint_.companions);
    checkpoint_.inputs.insert(checkpoint_.inputs.end(), release->inputs.begin(),
                              release->inputs.end());
  }
  const Arrangement& arrangement = exchange_->arrangement();
  if (arrangement.form() != Arrangement::Form::kHf) fail("a live model is saved in the hf layout");
  if (owners.size() != arrangement.tensors().size()) fail("each tensor needs one owner");
  plan_ = plan_safetensors_folder(checkpoint_, arrangement, options.max_shard_size, owners);
  for (const PlannedFile& file : plan_.weights) {
    for (const Segment& segment : file.segments)
      unwritten_[segment.tensor] = {files_.size(), &segment};
    const auto first =
        static_cast<size_t>(file.segments.front().tensor - arrangement.tensors().data());
    files_.push_back({owners[first], file.segments.size()});
  }
}

fs::path SharedSave::begin(const fs::path& destination) {
  const Destination checked(destination, options_.overwrite, checkpoint_.inputs, &plan_);
  report_ = describe_output(checkpoint_, exchange_->arrangement(), plan_,
                            options_.overwrite ? destination : "");
  checked.check_space(report_.bytes);
  report_.path = destination;
  staging_ = std::make_unique<Staging>(checked, options_.fsync);
  return staging_->path();
}

void SharedSave::write(const fs::path& folder, size_t tensor, std::span<const std::byte> bytes) {
  const OutputTensor& output = exchange_->arrangement().tensors().at(tensor);
  const auto found = unwritten_.find(&output);
  if (found == unwritten_.end()) fail("tensor {} was written already", output.name());
  const auto [number, segment] = found->second;
  if (std::ssize(bytes) != segment->payload_size()) {
    fail("tensor {} has {} bytes, but the plan needs {}", output.name(), bytes.size(),
         segment->payload_size());
  }
  const PlannedFile& planned = plan_.weights[number];
  auto& [owner, tensors_left, file] = files_[number];
  if (!file) {
    if (!is_folder(folder))
      fail("this rank cannot see {}; all ranks must share the destination's file system",
           folder.string());
    file = File::create(folder / planned.path);
    file->reserve(planned.size());
    file->write(0, std::as_bytes(std::span(planned.header)));
  }
  file->write(segment->offset, bytes);
  if (options_.fsync) file->start_flush(segment->offset, std::ssize(bytes));
  if (tensors_left == 1) {
    if (options_.fsync) file->flush();
    file->close();
  }
  --tensors_left;
  unwritten_.erase(found);
}

void SharedSave::finish(int rank) const {
  for (size_t number = 0; number < files_.size(); ++number) {
    if (files_[number].owner == rank && files_[number].tensors_left != 0) {
      fail("{} still lacks {} tensors", plan_.weights[number].path, files_[number].tensors_left);
    }
  }
}

SaveReport SharedSave::publish() {
  if (!staging_) fail("only the rank that began a save can publish it");
  for (const PlannedFile& file : plan_.weights) {
    if (File::open(staging_->path() / file.path).identity().size != file.size()) {
      fail("{} is not complete", file.path);
    }
  }
  write_small_files(plan_, staging_->path(), options_.fsync);
  staging_->publish();
  staging_.reset();
  report_.published = true;
  return report_;
}

}  // namespace reloom

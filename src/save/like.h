#pragma once

#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "plan/output_tensor.h"
#include "plan/unrounding.h"

// Writing a model in the form of the release that it was trained from: see docs/quantization.md.
namespace reloom {

// Throws if the target asks for anything that the release decides.
void check_like_target(const Target& target);

// With the towers and the files that it lacks, as if it had been opened with the release as its
// config. Its notes are only of that.
Checkpoint completed_from(const Checkpoint& release, Checkpoint checkpoint);

// A model's tensors in a release's form. It is made from names and shapes, and reads no values.
class Likeness {
 public:
  // Throws if the release is another model's. What is `served` to an engine has no multi-token
  // prediction, and nothing copied from the release but its calibration.
  Likeness(const Checkpoint& checkpoint, const Checkpoint& release, bool served);

  [[nodiscard]] const std::vector<std::string>& notes() const { return notes_; }
  // Once only. It has no place for the tensors that are copied from the release.
  [[nodiscard]] Layout take_layout() { return std::move(layout_); }
  // For that layout, and then the copies.
  [[nodiscard]] std::vector<OutputTensor> tensors(const Source& source, const Layout& layout) const;

  // The checkpoint's config and other files, with what the release says of dtype and quantization.
  [[nodiscard]] Json config(const Checkpoint& checkpoint, const Layout& layout) const;
  [[nodiscard]] Companions companions(const Checkpoint& checkpoint) const;

 private:
  class Builder;

  // The release's.
  std::shared_ptr<const Source> source_;
  std::shared_ptr<const Json> config_;
  Companions encoding_files_;

  bool served_;
  Layout layout_;
  std::vector<const CodedTensor*> cells_;     // For each tensor of the layout, or null.
  std::map<size_t, RoundedRelease> rounded_;  // By index in the layout.
  Container copies_;
  std::vector<std::string> new_modules_;  // Those with a matrix that the release lacks.
  bool copies_mtp_ = false;
  std::vector<std::string> notes_;
};

}  // namespace reloom

#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/json_fwd.h"
#include "layouts/megatron/options.h"
#include "reloom/options.h"
#include "source/source.h"

namespace reloom {

// The tokenizer and the other files that travel with the weights, each by its path in a folder.
using Companions = std::map<std::string, BlobPtr>;

// The shapes of carried tensors that have more axes than Dims holds.
struct LongShapes {
  std::map<std::string, std::vector<int64_t>, std::less<>> by_name;

  // What users and files are told of a tensor that has `shape` here.
  [[nodiscard]] std::vector<int64_t> of(std::string_view name, const Dims& shape) const {
    const auto found = by_name.find(name);
    return found == by_name.end() ? std::vector(shape.begin(), shape.end()) : found->second;
  }
};

// An open checkpoint, of whatever layout.
struct Checkpoint {
  fs::path path;
  std::string layout;                   // "hf", "openai" or "megatron".
  std::optional<LayerKeys> layer_keys;  // Megatron only.
  std::shared_ptr<const Source> source;
  std::shared_ptr<const Source> unmerged;  // If an adapter is merged into `source`: without it.
  std::shared_ptr<const Json> config;      // For Hugging Face, in the spellings that Reloom writes.
  Companions companions;
  Container calibration;         // See checkpoint/calibration.h.
  std::vector<fs::path> inputs;  // Every file that it may be read from. Output must not touch them.
  // The files as they were when opened. They hold all of `stamped`, which need not be `source`.
  std::vector<FileStamp> stamps;
  std::weak_ptr<const Source> stamped;

  std::map<std::string, int64_t> set_aside;  // Entries left out, counted by rule.
  std::map<std::string, std::string> details;
  std::vector<std::string> notes;
  // Phrases for what a conversion does not carry. Only a save reports them.
  std::vector<std::string> left_behind;
  LongShapes long_shapes;

  [[nodiscard]] const Model& model() const { return source->model(); }
};

}  // namespace reloom

#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/runner.h"
#include "layouts/shard.h"
#include "live/copies.h"
#include "source/checked_reader.h"

namespace reloom {

// Fills a shard's tensors from a checkpoint, reading only what the shard holds.
class ShardLoader {
 public:
  // The shard must have been made for `model`, and the source must hold the same model, though it
  // may have more multi-token prediction layers.
  ShardLoader(std::shared_ptr<const Source> source, const Model& model, Shard shard);

  // Padding becomes zeros. What it read has passed its CRC when it returns.
  void read(size_t tensor, std::span<std::byte> out, Runner& runner);

 private:
  std::shared_ptr<const Source> source_;
  Shard shard_;  // With the indices of the source's parameters.
  CheckedReader reader_;
};

// A rectangle of one expert's share of a parameter, in a shard's tensor.
struct ShardPart {
  size_t parameter = 0;
  Region region;
  // From the tensor to the whole parameter, row-major. So `to` gives each element's logical index.
  Stride stride;
  float shift = 0;       // Added to what is stored, it gives the value.
  bool indices = false;  // They are digested as f32, whichever integers hold them.
};

// Without padding.
std::vector<ShardPart> parts_of(const Model& model, const StoredTensor& tensor);

// The part's share of its parameter's fingerprint.
std::uint64_t digest_part(const ShardPart& part, const FlatBuffer& tensor);

}  // namespace reloom

#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/file.h"

namespace reloom {

// Such as "shard-00002-model-00001-of-00003.safetensors".
bool is_rank_shard(std::string_view name);

// The folder of a trainer's save that holds the weights, under Hugging Face's names.
struct SavedModel {
  enum class Form : std::uint8_t { kSharded, kDcp, kConsolidated, kAdapter };

  fs::path folder;
  Form form = Form::kSharded;
  std::string reason{};  // Why this step, if there was a choice.
};

// From that folder, a step's or a run's. Empty if there is none. A kDcp one may yet turn out to be
// an unfinished save of Megatron's.
std::optional<SavedModel> find_saved_model(const fs::path& path);

}  // namespace reloom

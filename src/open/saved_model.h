#pragma once

#include <optional>
#include <string>
#include <vector>

#include "open/saves.h"

// From whatever folder of a run the user gives, to the one that holds the weights.
namespace reloom {

// Such as "shard-00002-model-00001-of-00003.safetensors".
bool is_rank_shard(std::string_view name);

struct SavedModel {
  enum class Form : std::uint8_t {
    kExport,    // Safetensors, as a loader expects them.
    kSharded,   // Safetensors for each rank.
    kDcp,       // It may yet turn out to be an unfinished save of Megatron's.
    kMegatron,  // An iteration.
    kListed,    // A SaveForm.
    kAdapter,
  };

  fs::path folder;
  Form form = Form::kExport;
  const SaveForm* listed = nullptr;
  std::string reason{};              // Why this step, if there was a choice.
  std::vector<std::string> notes{};  // On what was passed over.
  fs::path rounded_copy{};           // An export of the same step, which the trainer made.
  fs::path file{};                   // Of torch.save, if the user named one in the folder.

  // With the one that says which folder was taken.
  [[nodiscard]] std::vector<std::string> all_notes() const;
};

// From that folder, an actor's, a step's or a run's. Empty if there is none. Throws if nothing
// settles which of two is meant.
std::optional<SavedModel> find_saved_model(const fs::path& path);

// Where the trainer may have put the config and the tokenizer of this save, the nearest first.
std::vector<fs::path> folders_around(const SavedModel& saved);

}  // namespace reloom

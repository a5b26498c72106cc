#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "open/saves.h"

// verl's and SkyRL's saves under FSDP, in which each rank calls torch.save: see docs/saves.md.
namespace reloom {

extern const SaveForm kRankFilesForm;

struct RankFile {
  int64_t world_size = 0;
  int64_t rank = 0;

  // The `kind` is "model", "optim" or "extra_state".
  [[nodiscard]] std::string name(std::string_view kind = "model") const;
};

// Of a name such as "model_world_size_8_rank_3.pt".
std::optional<RankFile> parse_rank_file(std::string_view name);

// The state dict as it was saved: with PEFT's names and factors, if a LoRA was trained.
Container read_rank_files(const Listing& listing);

}  // namespace reloom

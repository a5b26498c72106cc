#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "open/saves.h"

// The files in a folder that DeepSpeed's save_checkpoint wrote, as their names tell.
namespace reloom::deepspeed {

using RankFiles = std::map<int64_t, std::string>;

struct Files {
  explicit Files(const Listing& listing);

  std::string whole_model;  // Up to ZeRO-2.
  RankFiles rank_models;    // ZeRO-3.
  RankFiles optimizers;
  // Ulysses numbers files as tensor parallelism does, though its ranks cut no tensor.
  bool numbers_model_ranks = false;
  std::string refusal;  // Empty unless the names show what cannot be read.
};

bool is_state_file(std::string_view name);

// Throws if `saved_as`, the name that a file bears inside, is that of another rank's.
void check_not_renamed(std::string_view name, std::string_view saved_as);

// As SaveForm::lack.
std::string find_lack(const Listing& listing);

constexpr std::string_view kTensorParallelRefusal =
    "it was saved with DeepSpeed's tensor or pipeline parallelism, which Reloom does not read. "
    "Export the model with its trainer";
constexpr std::string_view kExpertParallelRefusal =
    "it was saved with DeepSpeed-MoE or AutoEP, whose expert files Reloom does not read. Export "
    "the model with its trainer";

}  // namespace reloom::deepspeed

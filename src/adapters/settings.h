#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "adapters/patterns.h"
#include "adapters/targets.h"
#include "base/file.h"

namespace reloom {

constexpr std::string_view kAdapterConfigFile = "adapter_config.json";
constexpr std::string_view kAdapterWeightsFile = "adapter_model.safetensors";

constexpr std::string_view kMergeWithPeft =
    "Merge this adapter with PEFT's merge_and_unload, and convert the result";

// Which axis of an expert's matrix lora_A runs along, where one adapter serves all the experts.
// PEFT has changed this twice, and a square matrix does not show it.
enum class ExpertRule : std::uint8_t {
  kUnversioned,  // PEFT 0.17, or another writer. They agree only on experts held as [in, out].
  kUnknown,      // A development version, during which the rule changed.
  kFirstAxis,    // PEFT 0.18: the first, as the model holds the matrix.
  kOutputs,      // PEFT 0.19.0.
  kInputs,       // From PEFT 0.19.1 on.
};

// What adapter_config.json says, with NeMo Automodel's additions.
struct AdapterSettings {
  Patterned ranks;
  Patterned alphas;
  bool rank_stabilized = false;
  bool ensures_tying = false;
  bool divides_expert_rank = false;  // By the number of experts for each token.
  ExpertRule expert_rule = ExpertRule::kUnversioned;
  bool fan_in_fan_out = false;
  bool has_bias = false;  // lora_B has one.
  Targets targets;
};

// Refuses every variant whose merge is not the base plus a scaled product.
AdapterSettings read_adapter_settings(const fs::path& folder);

}  // namespace reloom

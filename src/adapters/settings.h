#pragma once

#include <cstdint>
#include <map>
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

// How lora_B holds the experts of a fused parameter.
enum class ExpertOrder : std::uint8_t {
  kRankMajor,  // PEFT's: [index, rank * expert].
  kByExpert,   // [index, expert * rank].
  kOldUnsloth  // An adapter of Unsloth's that does not say. Then the model's type does.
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
  bool has_bias = false;        // lora_B has one.
  bool has_magnitudes = false;  // DoRA.
  // The trainable tokens, by the end of their module's name. An empty one is for any module.
  std::map<std::string, std::vector<std::int64_t>> tokens;
  std::map<std::string, ExpertOrder> expert_orders;  // By the last part of a parameter's name.
  Targets targets;
  // `targets` may name kinds of matrices that were not trained in any layer.
  bool overstates_targets = false;

  // Of a fused parameter's lora_B.
  [[nodiscard]] bool is_grouped_by_expert(const std::string& parameter,
                                          std::string_view model_type) const;
};

// Both refuse every variant whose merge is not known.
AdapterSettings adapter_settings(const Json& config);
AdapterSettings read_adapter_settings(const fs::path& folder);

}  // namespace reloom

#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "base/json_fwd.h"
#include "models/architecture.h"

namespace reloom {

// How a Hugging Face checkpoint holds a layer's experts.
enum class ExpertForm : std::uint8_t {
  kPerExpert,    // A gate, an up and a down matrix for each, as [out, in].
  kFused,        // [expert, out, in], with every gate row before the up rows.
  kInterleaved,  // [expert, in, out], with gate and up alternating.
  kMxfp4,        // [expert, out, in] in blocks, with gate and up alternating.
};

// The names that go with ExpertForm::kPerExpert.
struct PerExpertNames {
  std::string_view module = "mlp";  // It holds the router too.
  std::string_view gate = "gate_proj";
  std::string_view up = "up_proj";
  std::string_view down = "down_proj";
};

// What sets one model_type apart. The settings that all share are read in config.cpp.
struct Family {
  std::string_view model_type;
  std::string_view class_name;
  // transformers' defaults for the shared settings, as JSON.
  std::string_view defaults;
  // `read` finds the shared settings filled in, and a default role for each layer.
  void (*read)(const Json& config, Architecture& architecture);
  void (*write)(const Architecture& architecture, Json& config);

  std::string_view router_name{};  // Within the MoE module.
  // The forms that transformers loads for this family, the one that Reloom writes first.
  std::span<const ExpertForm> expert_forms{};
  PerExpertNames per_expert_names{};
  bool partial_rotary = false;  // transformers honours its `partial_rotary_factor`.
  bool mtp = false;             // Its checkpoints may have multi-token prediction layers.

  [[nodiscard]] bool allows(ExpertForm form) const;
};

extern const Family kDeepSeekV3;
extern const Family kGlm4Moe;
extern const Family kGptOss;
extern const Family kKimiK2;
extern const Family kLlama;
extern const Family kMixtral;
extern const Family kQwen2;
extern const Family kQwen3;
extern const Family kQwen3Moe;

std::span<const Family* const> families();
// An unsupported one is an error that lists the others.
const Family& find_family(std::string_view model_type);

// For the families' `read` and `write`.

// A required whole number, from 1 up to a limit that keeps products of sizes from overflowing.
std::int64_t read_size(const Json& config, std::string_view key);
// The same, from 0.
std::int64_t read_count(const Json& config, std::string_view key);
// `num_experts` or `num_local_experts`, whichever this version of transformers wrote.
std::int64_t read_expert_count(const Json& config);
void require_silu(const Json& config);
// Leaves the roles alone if the config has no `layer_types`.
void read_layer_types(const Json& config, Architecture& architecture);
Json layer_types(const Architecture& architecture);

}  // namespace reloom

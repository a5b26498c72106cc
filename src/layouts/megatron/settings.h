#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "models/settings.h"

namespace reloom {

// Works out the model from what a Megatron checkpoint says about itself and from a config.

// A config, or a trainer's settings as the fields of TransformerConfig and GPTModel together,
// with a name for messages.
struct StatedSettings {
  std::string origin;  // Such as "ckpt/iter_0000007/run_config.yaml".
  Json values;
};

// Megatron-LM's `args`, as read_torch_object gives them.
StatedSettings settings_from_args(const Json& args, std::string origin);
StatedSettings settings_from_run_config(std::string_view yaml, std::string origin);
// A TransformerConfig or a provider as JSON, which lacks the fields that hold functions.
StatedSettings settings_from_fields(const Json& fields, std::string origin);

// The families whose classes or specs the trainer names, of those that settings alone cannot tell.
std::vector<const Family*> families_named_by_code(const std::vector<StatedSettings>& trainer);
// Other classes and specs have maths of their own, which no field need show. `family` may be null.
void refuse_foreign_code(const Json& fields, const Family* family);

enum class Prefer : std::uint8_t { kNeither, kConfig, kCheckpoint };

struct MegatronModel {
  Settings settings;
  Json config;  // For Hugging Face.
  std::vector<std::string> notes;
};

// `trainer` comes from settings_from_args and its sibling, and may be empty. `config` is a Hugging
// Face config; one without a model_type only supplies the settings that it names. Nothing that
// changes the logits is guessed: a setting that nobody states, one that Reloom cannot honour and
// one on which the sources disagree are errors that name it. Under a preference, earlier entries of
// `trainer` outrank later ones.
MegatronModel resolve_megatron_model(const std::vector<StatedSettings>& trainer,
                                     const std::optional<StatedSettings>& config, Prefer prefer);

// Throws unless a live model with these fields, those of its TransformerConfig and GPTModel,
// computes what the Hugging Face config describes. Fields that it lacks are not compared.
void check_live_settings(const Json& fields, const Json& config);

}  // namespace reloom

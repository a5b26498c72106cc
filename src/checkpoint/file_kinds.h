#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

// What a file's name tells. Each name is a path relative to a model's folder.
namespace reloom {

constexpr std::string_view kTemplatesFolder = "additional_chat_templates/";
constexpr std::string_view kTemplateFile = "chat_template.jinja";
constexpr std::string_view kTokenizerConfig = "tokenizer_config.json";
constexpr std::string_view kGenerationConfig = "generation_config.json";

std::string_view last_part(std::string_view name);
// With its slash. Empty at the top.
std::string_view folder_part(std::string_view name);

bool is_vocabulary(std::string_view name);
bool is_tokenizer_part(std::string_view name);
bool is_chat_template(std::string_view name);
// A config's `auto_map` names these. They are copied and never run.
bool is_custom_code(std::string_view name);
// What transformers reads to tokenize and to generate.
bool is_companion(std::string_view name);
// Those, other tokenizers' files, processors' settings, licences and the model card.
bool is_model_file(std::string_view name);

// Also Python's caches.
bool is_hidden(std::string_view name);
bool is_credential(std::string_view name);
bool is_adapter_file(std::string_view name);
// It tells how the source's tensors are encoded, and would mislead about the output's.
bool describes_encoding(std::string_view name);

// In any format.
bool is_weights_file(std::string_view name);
// The N of "model-00001-of-N.safetensors".
std::optional<std::int64_t> shard_count_of(std::string_view name);
// Whether tools give this name to a whole model's weights, a shard of them or their index.
bool is_named_as_copy(std::string_view name);

// A folder such as "checkpoint-500" or "epoch_0_step_9".
struct Step {
  std::string_view kind;  // The same for all that one trainer saves.
  std::int64_t number = 0;
};
std::optional<Step> parse_step(std::string_view name);

// A trainer's optimizer, or its record of the iteration.
bool is_progress(std::string_view name);
// Trainer state, a step or a log. A folder's name may end with a slash.
bool is_sign_of_run(std::string_view name);

}  // namespace reloom

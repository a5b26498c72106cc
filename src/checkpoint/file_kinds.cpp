#include "checkpoint/file_kinds.h"

#include <algorithm>
#include <cctype>
#include <initializer_list>
#include <string>

#include "checkpoint/folder.h"

namespace reloom {
namespace {

using Words = std::initializer_list<std::string_view>;

bool is_any(std::string_view name, Words words) {
  return std::ranges::find(words, name) != words.end();
}

bool starts_with_any(std::string_view name, Words words) {
  return std::ranges::any_of(words, [&](std::string_view word) { return name.starts_with(word); });
}

bool ends_with_any(std::string_view name, Words words) {
  return std::ranges::any_of(words, [&](std::string_view word) { return name.ends_with(word); });
}

bool any_part(std::string_view name, bool (*test)(std::string_view)) {
  while (!name.empty()) {
    const std::string_view part = name.substr(0, name.find('/'));
    if (test(part)) return true;
    name.remove_prefix(std::min(part.size() + 1, name.size()));
  }
  return false;
}

bool is_at_top(std::string_view name) { return folder_part(name).empty(); }

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return lower;
}

bool is_usual_vocabulary(std::string_view name) {
  return is_any(name, {"tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model"});
}

bool completes_vocabulary(std::string_view name) {
  return is_any(name,
                {kTokenizerConfig, "merges.txt", "special_tokens_map.json", "added_tokens.json"});
}

bool is_legal_text_or_card(std::string_view name) {
  const std::string lower = lower_case(name);
  const bool text = lower.find('.') == std::string::npos ||
                    ends_with_any(lower, {".md", ".txt", ".rst", ".pdf", ".html", ".mit", "-2.0"});
  return text && starts_with_any(
                     lower, {"license", "licence", "notice", "copying", "readme", "model_card",
                             "model_license", "use_policy", "usage_policy", "third_party_notice"});
}

bool is_step(std::string_view part) {
  // Megatron-Bridge's starting point is no step of training.
  if (parse_step(part)) return part != "iter_0000000";
  return part.find('.') == std::string_view::npos &&
         starts_with_any(part, {"checkpoint-", "tmp-checkpoint-", "tmp_step_"});
}

bool is_log(std::string_view part) {
  const std::string_view stem = part.substr(0, part.find('.'));
  const bool is_table = ends_with_any(part, {".txt", ".json", ".jsonl", ".csv"});
  return is_any(part, {"wandb", "runs", "logs", "log", "tensorboard", "tb_logs", "mlruns",
                       "lightning_logs", "swanlog", ".hydra", "metrics.jsonl", "metrics.csv"}) ||
         is_any(stem, {"stdout", "stderr"}) || part.starts_with("events.out.tfevents") ||
         ends_with_any(part, {".log", ".out", ".err"}) ||
         part.find(".log.") != std::string_view::npos ||
         (is_table && (is_any(stem, {"log", "logs", "logging"}) || stem.ends_with("_log")));
}

bool is_optimizer(std::string_view part) {
  const std::string_view word = part.substr(0, part.find_first_of("._-"));
  return is_any(word, {"optim", "optimizer"}) && (is_weights_file(part) || part.ends_with(".pkl") ||
                                                  part.find('.') == std::string_view::npos);
}

// At any depth.
bool is_part_of_run(std::string_view part) {
  return is_step(part) || is_log(part) || (is_optimizer(part) && is_weights_file(part)) ||
         part.starts_with("training_args.") || is_any(part, {"trainer_state.json", "checkpoints"});
}

bool is_trainer_state(std::string_view name) {
  const bool state = starts_with_any(
      name, {"scheduler", "scaler", "rng_state", "random_states", "train_state", "training_state"});
  return (state && (is_weights_file(name) || name.ends_with(".pkl") ||
                    name.find('.') == std::string_view::npos)) ||
         is_optimizer(name) ||
         is_any(name, {kTrackerFile, kTrainStateTrackerFile, kRunConfigFile, kDcpIndexFile,
                       "LATEST", "LATEST.txt", "latest", "checkpoint", "all_results.json",
                       "train_results.json", "zero_to_fp32.py"}) ||
         starts_with_any(name, {"shard-", "mp_rank_", "model_world_size_"});
}

}  // namespace

std::string_view last_part(std::string_view name) { return name.substr(name.rfind('/') + 1); }

std::string_view folder_part(std::string_view name) { return name.substr(0, name.rfind('/') + 1); }

bool is_vocabulary(std::string_view name) {
  return is_usual_vocabulary(name) ||
         is_any(name, {"tekken.json", "vocab.txt", "spiece.model", "sentencepiece.bpe.model",
                       "sentencepiece.model", "spm.model", "source.spm", "target.spm"}) ||
         (is_at_top(name) &&
          (name.ends_with(".tiktoken") || name.starts_with("tokenizer.model.v")));
}

bool is_tokenizer_part(std::string_view name) {
  return is_vocabulary(name) || completes_vocabulary(name);
}

bool is_chat_template(std::string_view name) {
  return name == kTemplateFile || name == "chat_template.json" ||
         (folder_part(name) == kTemplatesFolder && name.ends_with(".jinja"));
}

bool is_custom_code(std::string_view name) {
  return name.ends_with(".py") && is_at_top(name) &&
         starts_with_any(name, {"tokenization_", "configuration_", "modeling_"});
}

bool is_companion(std::string_view name) {
  return is_usual_vocabulary(name) || completes_vocabulary(name) || is_chat_template(name) ||
         is_custom_code(name) || name == kGenerationConfig;
}

bool is_model_file(std::string_view name) {
  return is_companion(name) || is_vocabulary(name) ||
         (is_at_top(name) &&
          (name.ends_with("processor_config.json") || is_legal_text_or_card(name)));
}

bool is_hidden(std::string_view name) {
  return any_part(name, [](std::string_view part) {
    return part.starts_with('.') || part == "__pycache__" || part == "lost+found";
  });
}

bool is_credential(std::string_view name) {
  return any_part(name, [](std::string_view part) {
    const std::string lower = lower_case(part);
    const std::string_view stem = std::string_view{lower}.substr(0, lower.find('.'));
    return is_any(stem, {"token", "stored_tokens", "secret", "secrets", "netrc", "password",
                         "id_rsa", "id_ecdsa", "id_ed25519", "service_account", "service-account",
                         "hf_token", "access_token", "auth_token"}) ||
           ends_with_any(stem, {"credentials", "_secrets", "api_key", "api_keys"}) ||
           ends_with_any(lower, {".pem", ".key", ".p12", ".pfx", ".env"});
  });
}

bool is_adapter_file(std::string_view name) {
  return is_any(last_part(name), {"adapter_config.json", "adapter_model.safetensors",
                                  "adapter_model.bin", "adapters.safetensors"});
}

bool describes_encoding(std::string_view name) {
  return is_any(name, {"hf_quant_config.json", "quant_config.json", "quantize_config.json",
                       "quantization_config.json", "dtypes.json"});
}

bool is_weights_file(std::string_view name) {
  return ends_with_any(name, {".safetensors", ".bin",    ".pt",    ".pth",       ".ckpt",
                              ".distcp",      ".gguf",   ".ggml",  ".onnx",      ".onnx_data",
                              ".onnx.data",   ".h5",     ".keras", ".msgpack",   ".ot",
                              ".npz",         ".tflite", ".nemo",  ".llamafile", ".pte"});
}

std::optional<std::int64_t> shard_count_of(std::string_view name) {
  constexpr std::string_view kSuffix = ".safetensors";
  const size_t of = name.find("-of-");
  if (of == std::string_view::npos || !name.ends_with(kSuffix)) return std::nullopt;
  name.remove_suffix(kSuffix.size());
  return numbered(name.substr(0, of), "model-") ? numbered(name.substr(of), "-of-") : std::nullopt;
}

bool is_named_as_copy(std::string_view name) {
  name = last_part(name);
  if (const size_t index = name.find(".index."); index != std::string_view::npos) {
    return is_weights_file(name.substr(0, index));
  }
  if (!is_weights_file(name)) return false;
  // The other formats hold nothing but whole models.
  if (!ends_with_any(name, {".safetensors", ".bin", ".pt", ".pth", ".npz"})) return true;
  if (name.find("mtp") != std::string_view::npos) return false;
  return (name.find("-of-") != std::string_view::npos &&
          starts_with_any(name, {"model", "shard-"})) ||
         starts_with_any(name, {"model.", "pytorch_model", "consolidated", "weights.", "ggml",
                                "checkpoint", "state_dict", "openvino_model", "model_optim_rng"});
}

std::optional<Step> parse_step(std::string_view name) {
  if (name.starts_with("epoch_") && name.find("_step_") != std::string_view::npos) {
    name.remove_prefix(name.find("step_"));
  }
  for (const std::string_view kind : {"checkpoint-", "checkpoint_", "global_step_", "global_step",
                                      "step_", "step-", "step", "iter_", "epoch_", "epoch-"}) {
    if (const auto number = numbered(name, kind)) return Step{kind, *number};
  }
  return std::nullopt;
}

bool is_progress(std::string_view name) {
  // DeepSpeed keeps the optimizer in a folder that is named after the step.
  return name == "trainer_state.json" || is_optimizer(name) || numbered(name, "global_step");
}

bool is_sign_of_run(std::string_view name) {
  if (name.ends_with('/')) name.remove_suffix(1);
  return any_part(name, is_part_of_run) || (is_at_top(name) && is_trainer_state(name));
}

}  // namespace reloom

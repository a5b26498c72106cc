#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace reloom {

class Weights;

// Choices are spelled as on the command line. An unknown one is an error that lists the others.

/// Resources and callbacks for a long call. Callbacks run on the calling thread only.
struct RunOptions {
  int threads = 0;              ///< 0: every core that the process may use.
  std::int64_t max_memory = 0;  ///< Bytes of working buffers. 0: 192 MiB.
  std::function<void(std::int64_t done, std::int64_t total)> on_progress{};
  std::function<bool()> should_stop{};  ///< Polled many times a second.
};

/// Fetches a hub repository and returns its folder; `weights` is false where only the config and
/// tokenizer are needed. Without one, hub ids are looked up in the local hub cache.
using Download = std::function<std::filesystem::path(const std::string& repository,
                                                     const std::string& revision, bool weights)>;

struct OpenOptions {
  /// A Hugging Face folder, hub id or JSON file that supplies what the checkpoint lacks.
  std::optional<std::filesystem::path> config{};
  /// Which side wins where a config and the checkpoint's own settings disagree: "config" or
  /// "checkpoint". Empty makes a disagreement an error.
  std::string prefer{};
  Download download{};
  /// Opens a checkpoint that lacks tensors, or holds some in a transposed shape, so that `verify`
  /// can name them and `repair` mend them. Any other use of its weights is still an error.
  bool tolerant = false;
  /// A PEFT LoRA adapter's folder or hub id. It is merged into the weights as they are read.
  std::optional<std::filesystem::path> lora{};
  /// Carries each tensor under its own name even if Reloom knows the model's family.
  bool carry = false;
  /// The folder or hub id of the release that `Target::like` will name. Without a `config` it is
  /// that, except that the checkpoint's own settings win.
  std::optional<std::filesystem::path> like{};
  /// Files that `diff` wrote, oldest first. They apply as the weights are read, before `lora`.
  std::vector<std::filesystem::path> patches{};
};

/// The form that weights take on the way out.
struct Target {
  /// "hf", "openai", "automodel", "hooked", "megatron", "slime" or "megatron-bridge"; in memory
  /// also "transformers", "sglang" or "vllm".
  std::string layout{};
  std::string dtype = "keep";  ///< "keep", "bf16", "f16" or "f32".
  /// "keep", "none", or an encoding with any options, such as "fp8-block" or "int4:group=32".
  /// Empty: "keep", unless a dtype is given or an adapter changes quantized weights.
  std::string quant{};
  /// Megatron: "stacked", "per-layer" or "undoubled". Empty: the layout's own.
  std::string layer_keys{};
  /// For an engine that wants each expert's `down_proj` another way round: "out-in" or "in-out".
  std::string down_proj{};
  /// Patterns with `*` for the names of modules. Only those that match one of the first, if there
  /// is any, and none of the second are quantized. A carried model needs the first.
  std::vector<std::string> quant_only{};
  std::vector<std::string> quant_except{};
  /// For "hf": the release that the model was trained from. Each tensor gets its name, dtype and
  /// encoding from there, so none of the other fields may be set.
  std::shared_ptr<const Weights> like{};
};

/// One of several calls, on any machines and in any order, that write one output together.
struct Part {
  int index = 0;  ///< From 0.
  int count = 1;
};

struct SaveOptions {
  std::int64_t max_shard_size = 5'000'000'000;
  bool dry_run = false;
  bool overwrite = false;
  bool fsync = true;
  /// When quantizing a fine-tune: the model that it was trained from, to report what survives.
  std::shared_ptr<const Weights> base{};
  /// Goes on from where an interrupted call stopped, if there was one. The weights must be from
  /// `Weights::open`. A source or a target that has changed since is an error.
  bool resume = false;
  /// Writes only this share of the files, and resumes it. The last part to finish publishes.
  std::optional<Part> part{};
};

/// Sequences of one length, each starting at position 0.
struct Tokens {
  std::int64_t sequences = 1;
  std::vector<std::int64_t> ids{};  ///< Row-major.
};

struct VerifyOptions {
  /// With two checkpoints: runs both, and lets their logits decide on "rounded" and "changed".
  bool logits = false;
  /// With one: a safetensors file of `input_ids` and the `logits` that another stack gave for them.
  std::optional<std::filesystem::path> against{};
  /// The largest KL divergence of any token that passes. Unset, it follows from what is compared.
  std::optional<double> max_kl{};
};

struct SampleOptions {
  std::string model{};          ///< A preset's name, or a config as for `OpenOptions::config`.
  std::optional<int> layers{};  ///< Replaces the model's number of layers.
  std::uint64_t seed = 0;
  Download download{};
};

}  // namespace reloom

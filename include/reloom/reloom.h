#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "reloom/error.h"
#include "reloom/options.h"

namespace reloom {

/// "major.minor.patch".
std::string version();

struct TensorInfo {
  std::string name;
  std::string dtype;  ///< "bf16", "f16", "f32", "u8", ...
  std::vector<std::int64_t> shape;
};

/// A row-major tensor that owns its memory, which is aligned to 64 bytes.
struct Tensor {
  TensorInfo info;
  std::shared_ptr<std::byte> data;
};

/// The tensors of one layout, each read when it is asked for. Its threads sleep between tensors,
/// and end with the last one or with the stream.
class TensorStream {
 public:
  /// Empty after the last tensor.
  std::optional<Tensor> next(const RunOptions& run = {});

 private:
  friend class Weights;
  struct State;
  explicit TensorStream(std::shared_ptr<State> state);
  std::shared_ptr<State> state_;
};

/// What quantizing did to one kind of parameter, over all layers.
struct QuantizationError {
  std::string parameter;  ///< Such as "experts.down".
  double error = 0;       ///< The norm of the change, over that of the values.
  /// With a base, a release or an adapter: the share of the update that is left, measured along it.
  std::optional<double> survived;
  std::optional<double> kept{};  ///< With a release: the share of blocks that kept its bytes.
  std::int64_t rescaled = 0;     ///< With a release: the matrices whose own scale had to grow.
};

/// What a call wrote, or would write in a dry run.
struct SaveReport {
  std::filesystem::path path;
  std::int64_t files = 0;
  std::int64_t tensors = 0;
  std::int64_t bytes = 0;
  std::vector<std::string> notes;          ///< Choices made on the way, and warnings.
  std::vector<std::string> megatron_args;  ///< For Megatron layouts: the launch flags that match.
  std::vector<QuantizationError> quantization;
  bool published = false;  ///< False in a dry run, and for each part but the last.
};

struct Finding {
  std::string parameter;  ///< Such as "layers.3.experts.down", or a setting's name for "config".
  std::string cause;      ///< Such as "changed", "missing" or "config".
  std::string detail;
};

/// How far apart two sets of logits are. KL is from the first, or from the recorded ones, in nats.
struct LogitsReport {
  std::int64_t tokens = 0;
  double max_kl = 0;
  double mean_kl = 0;
  double max_abs = 0;
  double top1_agreement = 0;  ///< The share of tokens, from 0 to 1.
  double max_kl_allowed = 0;
  /// Where the hidden states of two checkpoints first part: "embedding", "layers.3" or "head".
  /// Empty if they never do.
  std::string first_difference;
};

struct Verdict {
  bool same = false;
  std::vector<Finding> findings;
  std::optional<LogitsReport> logits;
};

struct RepairReport {
  SaveReport saved;
  std::vector<Finding> repaired;
};

/// A digest of each parameter that is the same in every layout, encoding and sharding.
struct Fingerprint {
  int version = 0;
  std::map<std::string, std::uint64_t> parameters;
};

/// An open checkpoint. Copies are cheap and share it; const calls may run on many threads.
class Weights {
 public:
  /// Recognises the layout and checks that the checkpoint is complete. Reads headers only.
  static Weights open(const std::filesystem::path& path, const OpenOptions& options = {});

  /// The JSON object that `reloom inspect --json` prints.
  [[nodiscard]] std::string describe() const;
  /// The model's Hugging Face config.json.
  [[nodiscard]] std::string config() const;
  /// Choices made while opening, such as which iteration was taken, and warnings.
  [[nodiscard]] std::vector<std::string> notes() const;
  /// The checkpoint's own tensors, by name.
  [[nodiscard]] std::vector<TensorInfo> stored_tensors() const;
  /// The flags that make Megatron-LM build this model.
  [[nodiscard]] std::vector<std::string> megatron_args() const;

  [[nodiscard]] Fingerprint fingerprint(const RunOptions& run = {}) const;
  /// Runs the model in fp32, a layer at a time. The result is f32, [sequences, length, vocabulary].
  [[nodiscard]] Tensor logits(const Tokens& tokens, const RunOptions& run = {}) const;

  /// Like `save`, it refuses to round away over 10% of an adapter's update unless `target` names a
  /// dtype or an encoding. `run` is for estimating that.
  [[nodiscard]] TensorStream tensors(const Target& target, const RunOptions& run = {}) const;
  /// The folder appears whole or not at all.
  SaveReport save(const std::filesystem::path& destination, const Target& target,
                  const SaveOptions& options = {}, const RunOptions& run = {}) const;

 private:
  friend struct WeightsAccess;
  struct State;
  explicit Weights(std::shared_ptr<const State> state);
  std::shared_ptr<const State> state_;
};

/// Compares the models' settings and every value, whatever the two layouts are, and names the cause
/// of each difference.
Verdict verify(const Weights& a, const Weights& b, const VerifyOptions& options = {},
               const RunOptions& run = {});

/// Checks one checkpoint: that it is complete, passes its CRCs, and has no NaN, no infinity and no
/// tensor of zeros.
Verdict verify(const Weights& weights, const VerifyOptions& options = {},
               const RunOptions& run = {});

/// Writes `broken` with its faults of arrangement undone, as judged by the model that it was
/// trained from. An empty `target.layout` keeps its own. Ambiguous evidence is an error.
RepairReport repair(const Weights& broken, const std::filesystem::path& destination,
                    const Weights& base, const Target& target = {}, const SaveOptions& options = {},
                    const RunOptions& run = {});

std::vector<std::string> sample_presets();

/// Writes a Hugging Face checkpoint of seeded random weights.
SaveReport sample(const std::filesystem::path& destination, const SampleOptions& sample,
                  const SaveOptions& options = {}, const RunOptions& run = {});

}  // namespace reloom

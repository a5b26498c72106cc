#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "reloom/reloom.h"

namespace reloom {

/// A LoRA adapter by itself, to convert or compare without merging. Copies are cheap and share it.
class Adapter {
 public:
  /// `options.config` is its base. For a known family only the config of that is needed.
  static Adapter open(const std::filesystem::path& path, const OpenOptions& options);

  /// The JSON object that `reloom inspect --json` prints.
  [[nodiscard]] std::string describe() const;
  /// Choices made while opening, such as which step was taken, and warnings.
  [[nodiscard]] std::vector<std::string> notes() const;

  /// `target.layout` is "peft", "vllm" or "sglang". The folder appears whole or not at all.
  SaveReport save(const std::filesystem::path& destination, const Target& target,
                  const SaveOptions& options = {}, const RunOptions& run = {}) const;

 private:
  friend Verdict verify(const Adapter& a, const Adapter& b, const RunOptions& run);
  struct State;
  explicit Adapter(std::shared_ptr<const State> state);
  std::shared_ptr<const State> state_;
};

/// Compares what they do to their base, whatever their forms, ranks and scales are.
Verdict verify(const Adapter& a, const Adapter& b, const RunOptions& run = {});

}  // namespace reloom

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/runner.h"
#include "containers/safetensors.h"
#include "save/adapter_plan.h"

namespace reloom {

// The adapter_model.safetensors of a plan, which must outlive it.
class AdapterFile {
 public:
  // Without a `dtype`, each tensor has the narrowest that holds it exactly.
  AdapterFile(const LoneAdapter& adapter, const AdapterPlan& plan, std::optional<DType> dtype);

  [[nodiscard]] int64_t tensors() const { return std::ssize(tensors_); }
  [[nodiscard]] int64_t size() const { return size_; }
  // The number of tensors whose values `dtype` changes.
  [[nodiscard]] int64_t rounded() const { return rounded_; }

  void write(const fs::path& path, bool flush, Runner& runner) const;

 private:
  struct Scratch;
  // A run of lines, each of which is read whole.
  struct Lines {
    SafetensorsEntry entry;
    int64_t count = 0;
    const FactorStack* stack = nullptr;
    bool is_lora_a = false;               // [expert * rank, index], or else [index, rank * expert].
    const StoredTensor* saved = nullptr;  // In place of a stack.

    [[nodiscard]] int64_t length() const;
    [[nodiscard]] int64_t bytes(int64_t lines) const;
  };

  void add_stack(const std::string& name, const FactorStack& stack, bool is_lora_a,
                 std::vector<int64_t> shape = {});
  void add_module(const std::string& layer, const LoraModule& module);
  void add(Lines lines);
  static void read_stack(const Lines& tensor, Range lines, Scratch& scratch, FactorCache& cache);
  void read_saved(const Lines& tensor, Range lines, Scratch& scratch) const;

  std::optional<DType> dtype_;
  DType of_zeros_ = DType::kF32;
  std::shared_ptr<const Source> saved_values_;
  std::vector<std::unique_ptr<FactorStack>> token_stacks_;
  std::vector<Lines> tensors_;
  std::string header_;
  int64_t size_ = 0;
  int64_t rounded_ = 0;
};

}  // namespace reloom

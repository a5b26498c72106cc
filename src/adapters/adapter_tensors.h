#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "adapters/changes.h"

namespace reloom {

// A LoRA layer's wrapper around its module.
constexpr std::string_view kLayerWrapper = ".base_layer";

std::string without_layer_wrappers(std::string name);

// "a.b" from "a.b.base_layer.lora_A.weight" or "a.b.bias".
std::string adapted_module(const std::string& name);

// An adapter's tensors, by their names in the model that PEFT wrapped. Each is taken once.
class AdapterTensors {
 public:
  using Entry = Container::value_type;
  using Pair = std::pair<const Entry*, const Entry*>;

  // They have plain names.
  explicit AdapterTensors(const Container& tensors);

  const Entry* take(const std::string& name);
  // Both, or neither.
  Pair take_pair(const std::string& a, const std::string& b);
  [[nodiscard]] std::map<std::string, const Entry*> left() const { return unused_; }

 private:
  std::map<std::string, const Entry*> unused_;
};

// The orders in which a factor's axes are saved.
enum class Packing : std::uint8_t {
  kLoraA,     // [expert * rank, index]
  kLoraB,     // [index, rank * expert]
  kGroupedB,  // [index, expert * rank]
  kStackedA,  // [expert, index, rank]
  kStackedB,  // [expert, rank, index]
  kVector,    // [index]
};

// `advice` ends the message.
void require_shape(const AdapterTensors::Entry& entry, const Dims& shape, std::string_view advice);

// lora_A and lora_B of a convolution with a kernel of this shape, as the matrices that they are.
std::pair<AdapterTensors::Entry, AdapterTensors::Entry> flattened_factors(
    AdapterTensors::Pair factors, const Dims& kernel);

Factor view_factor(const AdapterTensors::Entry& entry, Packing packing, int64_t experts,
                   int64_t length, int64_t rank, std::string_view advice = {});

// Tinker's: [expert, rank, in] and [expert, out, rank], of which one may serve all the experts.
// Gives the factors of the rows and of the columns.
std::pair<Factor, Factor> view_stacks(AdapterTensors::Pair factors, int64_t experts, int64_t rows,
                                      int64_t columns);

// Those of the LoRA layer of this name, if the adapter is a DoRA.
std::optional<Magnitudes> take_magnitudes(AdapterTensors& tensors, const AdapterSettings& settings,
                                          const std::string& layer, int64_t length,
                                          bool of_columns);

// PEFT has no such thing, and so no rule for which values share a magnitude.
void refuse_dora_on_fused(const AdapterSettings& settings, const std::string& name);

// Makes a vector an update of rank 1.
Factor just_one();

// `key` is what the patterns are matched against, and `found` the rank that the tensors have. The
// config's rank is divided by `divisor` first.
float scale_of(const AdapterSettings& settings, const std::string& key, int64_t found,
               int64_t divisor = 1);

}  // namespace reloom

#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>

#include "adapters/factor.h"
#include "adapters/settings.h"

namespace reloom {

// A LoRA layer's wrapper around its module.
constexpr std::string_view kLayerWrapper = ".base_layer";

std::string without_layer_wrappers(std::string name);

// An adapter's tensors, by their names in the model that PEFT wrapped. Each is taken once.
class AdapterTensors {
 public:
  using Entry = Container::value_type;
  using Pair = std::pair<const Entry*, const Entry*>;

  explicit AdapterTensors(const Container& tensors);

  const Entry* take(const std::string& name);
  // Both, or neither.
  Pair take_pair(const std::string& a, const std::string& b);
  // Without those that PEFT saves twice.
  [[nodiscard]] std::map<std::string, const Entry*> left() const;

 private:
  std::map<std::string, const Entry*> unused_;
};

// The orders in which a factor's axes are saved.
enum class Packing : std::uint8_t {
  kLoraA,     // [expert * rank, index]
  kLoraB,     // [index, rank * expert]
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

// Makes a vector an update of rank 1.
Factor just_one();

// `key` is what the patterns are matched against, and `found` the rank that the tensors have. The
// config's rank is divided by `divisor` first.
float scale_of(const AdapterSettings& settings, const std::string& key, int64_t found,
               int64_t divisor = 1);

}  // namespace reloom

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/json.h"

namespace reloom {

// What is known of the run in which Megatron-Bridge trained an adapter.
struct BridgeSettings {
  double alpha = 0;
  std::optional<int64_t> rank;  // Of every adapter but the experts'.
  Json model = Json::object();  // The fields of its TransformerConfig, as far as they are stated.
  std::string file;             // The run_config.yaml in which to state more, present or not.

  // A field of `model` that the update depends on, for the reason given.
  template <typename T>
  [[nodiscard]] T needed(std::string_view field, std::string_view reason) const {
    if (const std::optional<T> value = optional_value<T>(model, field)) return *value;
    fail_unstated("model", field, reason);
  }
  [[noreturn]] void fail_unstated(std::string_view section, std::string_view field,
                                  std::string_view reason) const;

  // Takes in run_config.yaml's `peft` section. Refuses what is no LoRA or DoRA.
  void read_peft(const Json& peft);
};

}  // namespace reloom

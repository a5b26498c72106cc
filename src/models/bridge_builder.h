#pragma once

#include <string>
#include <string_view>

#include "base/json_fwd.h"

namespace reloom {

// The classes by which Megatron-Bridge builds a model that has no provider.
struct BridgeBuilder {
  std::string config;
  std::string builder;
  std::string transformer = "megatron.bridge.models.transformer_config.TransformerConfig";
  std::string_view own_fields{};  // Those that `config` has beyond a GPT or hybrid model's.
};

// Turns a provider's fields into that config, which keeps TransformerConfig's apart. Bridge drops a
// field that is in the wrong half without a word.
void split_for_builder(const BridgeBuilder& classes, Json& model);

}  // namespace reloom

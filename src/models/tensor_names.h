#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"

// What transformers' habits of naming say about a tensor of a model that has no family.
namespace reloom {

constexpr std::string_view kHeadName = "lm_head.weight";

std::vector<std::string> name_parts(std::string_view name);

// All but the last part: a tensor's module, or the module that holds one.
std::string_view parent_of(std::string_view name);

// Whether a pattern, in which "*" stands for any text, is some run of the name's parts. So a module
// stands for all that it holds.
bool matches_parts(std::string_view pattern, std::string_view name);

// "model.layers.3.mlp.experts" for any tensor of that layer's routed experts, and else nothing.
std::string_view experts_module(std::string_view name);

// Whether it is the weight of transformers' Conv1D, a linear layer that is [in, out].
bool is_conv1d(const Json& config, std::string_view name);

// Both are of the tensor that has a row for each token, with its ".weight".
bool is_embedding_name(std::string_view name);
bool is_head_name(std::string_view name);
// What heads' modules are called.
std::span<const std::string_view> head_modules();

// "model.layers.3.mlp.gate.weight" is in layer 3 of "model.layers.".
struct LayerName {
  std::string_view list;
  std::int64_t number = 0;
  std::string_view rest;  // From the dot after the number.
};
std::optional<LayerName> split_at_layer(std::string_view name);
// "model.layers.3" for that name, and nothing for one outside the layers.
std::string_view layer_of(std::string_view name);

// By tie_word_embeddings, in the config or its text_config. Empty if neither says, since the
// default differs from type to type.
std::optional<bool> declares_tie(const Json& config);

}  // namespace reloom

#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "adapters/megatron_settings.h"
#include "containers/container.h"
#include "layouts/layout.h"
#include "models/place.h"

// Where the keys of an adapter of Megatron-Bridge's lie in a model.
namespace reloom {

// Between a linear layer's key and those of its adapter.
constexpr std::string_view kBridgeAdapter = ".adapter.";

// The weight of a linear layer of Megatron's, in one layer of the model.
struct FusedMatrix {
  Rows rows;                          // In the order that a lone rank has them.
  std::vector<std::string> sections;  // If each run has a key of its own: its ending, such as ".z".
  Split split = Split::kWhole;
};

struct LinearLayer {
  std::optional<int64_t> layers;            // How many are stacked under its key.
  std::map<int64_t, FusedMatrix> matrices;  // By their place in that stack, or at 0.
  bool has_post_norm = false;               // The module ends in a norm.
};

struct AdaptedLayers {
  std::map<std::string, LinearLayer> linear;  // Those that have an adapter, by key.
  Layout whole;                               // The weights that the checkpoint holds in full.
};

// Every key must have a place.
AdaptedLayers find_adapted_layers(const Model& model, const Container& tensors,
                                  const BridgeSettings& settings);

// How tensor parallel ranks left the rows of a tensor that has one for each of a matrix's.
struct RowOrder {
  int64_t ranks = 1;
  bool each_part = false;  // A rank has its share of each run in turn.
  bool halved = false;     // All ranks' first halves come before their second, as for SwiGLU.
};

// `rows`, which follow one another, with the positions that they have in such a tensor.
Rows rows_as_saved(Rows rows, const RowOrder& order);

}  // namespace reloom

#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "layouts/megatron/options.h"
#include "layouts/resolver.h"

namespace reloom {

// The global tensors of a torch_dist checkpoint. They do not depend on TP, PP or EP.

// Some norms have one key under Transformer Engine's spec and another under the local one. With
// both keys, either kind of model loads the checkpoint.
enum class Spec : std::uint8_t { kBoth, kTransformerEngine, kLocal };

struct MegatronOptions {
  LayerKeys layer_keys = LayerKeys::kStacked;
  std::string prefix{};
  // Rows of the embedding and the head, padding included. 0: the vocabulary.
  int64_t embedding_rows = 0;
  int64_t head_rows = 0;
  Spec spec = Spec::kBoth;
  HasTensor has{};  // If set, only those of a norm's keys that the checkpoint has.
  bool tied_head_stored = false;
  bool rootless = false;  // The language model was saved alone, so its keys lack the family's root.
};

Layout megatron_layout(const Model& model, const MegatronOptions& options);

// The options that a checkpoint's index dictates. `shape_of` is null for a key that it lacks; they
// keep a copy of it.
MegatronOptions detect_megatron_options(
    const Model& model, const std::function<const Dims*(std::string_view)>& shape_of);

// A model that Megatron cannot hold is an error that says why.
const Family& megatron_family(const Model& model);
// The Megatron row of a parameter, if it is the first that the row places.
std::optional<Placed> megatron_placed(const Model& model, size_t parameter, LayerKeys keys);
// The row that has it, first or not. A parameter with none is an error that names its module.
Placed megatron_place_of(const Model& model, size_t parameter,
                         LayerKeys keys = LayerKeys::kPerLayer);
// That of the head, holding the embedding if they are tied.
Placed megatron_head(const Model& model);
Stem megatron_stem(const Model& model, Tower tower, LayerKeys keys);
bool is_stacked(const Stem& stem, LayerKeys keys);
// How many layers Megatron counts in the tower.
int megatron_layers(const Model& model, LayerKeys keys, Tower tower = Tower::kMain);
// How many the tensor holds that stacks this parameter.
int stacked_layers(const Model& model, LayerKeys keys, const Parameter& parameter);
// kUndoubled if these names of a rank's tensors show it, and otherwise kPerLayer.
LayerKeys held_layer_keys(const Model& model, std::span<const std::string> names);
// Where torch_dist keeps what a layer has under some name.
struct SavedName {
  std::string name;
  int index = 0;   // Along the first axis, if it is stacked,
  int layers = 0;  // which is this long.
};
SavedName saved_name(const Model& model, LayerKeys keys, const Parameter& parameter,
                     std::string name);
// Whether they differ, so that no tensor can hold them all.
bool layers_differ(const Model& model);
std::string megatron_embedding_key(const Model& model, bool rootless);

// "mlp.experts.linear_fc1" with `inserted` after its "experts.".
std::string within_experts(std::string name, std::string_view inserted);

bool is_mtp_key(std::string_view key);

constexpr std::string_view kExtraStateRule = "extra state";
constexpr std::string_view kOptimizerRule = "optimizer state";

// The rule under which an entry that is no weight is left out, or nothing.
std::string_view megatron_set_aside_rule(std::string_view key);

std::string_view name_of(LayerKeys keys);

}  // namespace reloom

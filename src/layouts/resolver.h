#pragma once

#include <functional>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "layouts/layout.h"
#include "models/place.h"

// Turns rows into stored tensors, for every stack.
namespace reloom {

// Whether a checkpoint or a rank has a tensor of that name. Empty when writing.
using HasTensor = std::function<bool(std::string_view name)>;

using Tables = std::initializer_list<std::span<const Place>>;

// A row, with the parameters that it places in one layer.
struct Placed {
  Place place;
  std::vector<size_t> parts;
  bool bias = false;  // They are the biases of the row's parts.

  // Its spellings, with "*" filled in.
  [[nodiscard]] std::vector<std::string> names() const;
};

// The first row that has a parameter of this name within its layer. Null if none has.
const Place* find_place(Tables tables, std::string_view local);
// That row with its parts, if there is one.
std::optional<Placed> placed_with(const Model& model, size_t parameter, Tables tables);
// The same, only if the parameter is the first of them, so that each tensor comes once.
std::optional<Placed> placed_from(const Model& model, size_t parameter, Tables tables);
// The row of the head, holding the embedding.
Placed tied_head(const Model& model, Tables tables);

// The parameters that its module joins with this one, itself included: q, k and v, or a gate and
// its up. They are what converters confuse.
std::vector<size_t> fused_with(const Model& model, size_t parameter);
// The up beside it, if this is an MLP's gate or its bias.
std::optional<size_t> second_of_pair(const Model& model, size_t parameter);

// The number that a stack gives the parameter's layer.
int layer_number(const Model& model, const Parameter& parameter, const Stem& stem);
// The spellings of what precedes the parameter's name. With no `number`, for stacked layers.
std::vector<std::string> prefixes_of(const Parameter& parameter, const Stem& stem,
                                     std::optional<int> number);
// Each name under each prefix.
std::vector<std::string> spellings(std::span<const std::string> prefixes,
                                   std::span<const std::string> names);
// The first that is there, as its expert 0, or else the first.
const std::string& choose_spelling(std::span<const std::string> names, const HasTensor& has);
// With its "{}", if any, filled in.
std::string for_expert(std::string name, int64_t expert);

// The rows of the parts, in the row's order.
Rows rows_of(const Model& model, const Placed& placed);
// One tensor, of all experts unless `expert` is given.
StoredTensor resolve(const Model& model, const Placed& placed, std::string name, const Rows& rows,
                     std::optional<int64_t> expert = {});
// Adds that tensor or, if the name has a "{}", one for each expert.
void add_resolved(const Model& model, const Placed& placed, const std::string& name,
                  Layout& layout);
// The same under the stem, in the spelling that is there.
void add_resolved(const Model& model, const Placed& placed, const Stem& stem, const HasTensor& has,
                  Layout& layout);

}  // namespace reloom

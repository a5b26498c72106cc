#include "verify/channel_flow.h"

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include "models/tensor_names.h"

namespace reloom {
namespace {

// The ends of names that begin alike.
struct Flow {
  std::string_view giver;
  std::string_view taker;
  std::string_view gate{};  // Without one, the activation lies between the two.
};

constexpr std::array<Flow, 8> kFlows = {
    {{"attention.v", "attention.out"},
     {"attn.v", "attn.out"},
     {".up", ".down", ".gate"},
     {".v_proj.weight", ".o_proj.weight"},
     {".v_proj.weight", ".out_proj.weight"},
     {".wv.weight", ".wo.weight"},
     {".up_proj.weight", ".down_proj.weight", ".gate_proj.weight"},
     {".w3.weight", ".w2.weight", ".w1.weight"}}};

// It ends its block, and so takes no norm's outputs.
bool is_last(const Parameter& matrix) {
  constexpr auto kEnds = std::to_array<std::string_view>(
      {".out", ".down", ".o_proj.weight", ".out_proj.weight", ".wo.weight", ".down_proj.weight",
       ".down_proj", ".w2.weight", ".dense.weight", ".fc2.weight", ".c_proj.weight"});
  return std::ranges::any_of(kEnds,
                             [&](std::string_view end) { return matrix.name.ends_with(end); });
}

// "model.layers.3.mlp" for any tensor under it.
std::string_view block_of(std::string_view name) {
  return name.substr(0, name.find('.', layer_of(name).size() + 1));
}

}  // namespace

std::optional<size_t> taker_of_rows(const Model& model, size_t matrix) {
  const std::string& name = model[matrix].name;
  for (const auto& [giver, taker, gate] : kFlows) {
    if (!name.ends_with(giver)) continue;
    const auto beside = [&, size = name.size() - giver.size()](std::string_view end) {
      return model.find(name.substr(0, size).append(end));
    };
    if (const auto found = beside(taker); found && (gate.empty() || beside(gate))) return found;
  }
  return std::nullopt;
}

bool may_take_norm(const Model& model, size_t matrix, size_t norm) {
  if (is_last(model[matrix]) || model[matrix].size[kColumn] != model[norm].values()) return false;
  // A norm that is declared after its block's matrices is applied after them.
  return model.is_carried() || (model[norm].use == Use::kNorm &&
                                model[norm].block == model[matrix].block && norm < matrix);
}

bool shares_inputs(const Model& model, size_t matrix, size_t other) {
  const Parameter& first = model[matrix];
  const Parameter& second = model[other];
  return second.is_matrix() && !is_last(second) && second.size[kColumn] == first.size[kColumn] &&
         (model.is_carried() ? block_of(first.name) == block_of(second.name)
                             : first.block == second.block);
}

std::optional<size_t> added_to(const Model& model, size_t parameter) {
  if (!model.is_carried()) return model.bias_of(parameter);
  const std::string& name = model[parameter].name;
  if (!name.ends_with(".weight")) return std::nullopt;
  return model.find(std::string(parent_of(name)) + ".bias");
}

}  // namespace reloom

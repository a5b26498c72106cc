#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "models/model.h"

// What the code around a live model asks about its family.
namespace reloom {

// Whether any of these tensors is under a top-level module of the family's Hugging Face class.
bool has_hf_names(const Model& model, std::span<const std::string> names);

// The layer of each router, by its module's name in transformers or in NeMo Automodel.
std::map<std::string, int> router_modules(const Model& model);

// For each table that a multi-token prediction layer may repeat, the parameter that it repeats.
std::map<std::string, std::string> mtp_tables(const Model& model);

// The indices of the parameters that may be infinite, as a bound may.
std::vector<size_t> unbounded_parameters(const Model& model);

// The parameters of `other` in multi-token prediction layers that `model` lacks.
std::vector<std::string> further_mtp(const Model& model, const Model& other);

// Whether its experts compute what reloom.torch's packed ones do.
bool has_known_experts(const Model& model);
// Whether each layer is attention and an MLP that depend on no other layer's place or settings.
bool has_plain_layers(const Model& model);

// Without what the config says of RoPE and no module knows, for one who computes only the rest.
Settings without_foreign_rope(Settings settings);

}  // namespace reloom

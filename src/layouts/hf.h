#pragma once

#include <string_view>

#include "layouts/resolver.h"
#include "models/family.h"

namespace reloom {

struct HfOptions {
  ExpertForm experts = ExpertForm::kSaved;  // Also where the family has no such form.
  // Whether each expert's down matrix is [in, out], for a receiver that departs from the form.
  std::optional<bool> down_transposed{};
  // Whether the model's multi-token prediction layers, if it has any, are there.
  bool mtp = true;
};

Layout hf_layout(const Model& model, const HfOptions& options = {});

struct StoredHfLayout {
  Layout layout;
  bool automodel = false;  // Some names are those of NeMo Automodel's modules.
};

// The layout that a checkpoint's tensor names dictate. Each layer's experts may have their own
// form, and tied embeddings either name or both.
StoredHfLayout stored_hf_layout(const Model& model, const HasTensor& has);

// Every name that a checkpoint may have for a parameter's tensor.
std::vector<std::string> hf_spellings(const Model& model, size_t parameter);

// The cosines and sines of each position, which follow from the config.
constexpr std::string_view kRotaryTablesRule = "rotary tables";
bool is_rotary_table(std::string_view name);

// The rule under which a tensor that is no weight is left out, or nothing.
std::string_view hf_set_aside_rule(std::string_view name);

}  // namespace reloom

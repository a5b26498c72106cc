#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "layouts/layout.h"
#include "models/family.h"

namespace reloom {

struct HfOptions {
  // One for each layer; the last serves any further ones. Empty: the family's own, unquantized.
  std::vector<ExpertForm> expert_forms{};
  // With tied embeddings, a file may hold either name or both.
  bool embedding_stored = true;
  bool tied_head_stored = false;
  // Whether each expert's down matrix is [in, out], for a receiver that departs from the form.
  std::optional<bool> down_transposed{};
  // As NeMo Automodel's own models hold the experts and the router in memory.
  bool automodel = false;
  // As they hold the sinks under Transformer Engine's attention.
  bool softmax_offset = false;
  // Whether the model's multi-token prediction layers, if it has any, are there.
  bool mtp = true;
};

Layout hf_layout(const Model& model, const HfOptions& options = {});

// The options that a checkpoint's tensor names dictate.
HfOptions detect_hf_options(const Model& model, const std::function<bool(std::string_view)>& has);

// The rule under which a tensor that is no weight is left out, or nothing.
std::string_view hf_set_aside_rule(std::string_view name);

}  // namespace reloom

#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "adapters/fitted_adapter.h"

namespace reloom {

// An adapter that is converted or compared by itself. Its base may be no more than a config, so
// the values of `fitted.base` cannot be read.
struct LoneAdapter {
  fs::path path;
  FittedAdapter fitted;
  std::shared_ptr<const Model> unadapted;  // Before the adapter untied or resized it.
  bool base_is_tied = false;
  std::shared_ptr<const Json> config;  // Its adapter_config.json, or an empty object.
  std::string base_name;               // For base_model_name_or_path.
  std::string base_revision;
  Companions companions;  // Its own, and none of the base's.
  Container value_head;   // From a file of its own, which is among those.
  // Opens the base's weights, if they are on this machine.
  std::function<std::optional<Checkpoint>()> base_weights;

  [[nodiscard]] const Model& model() const { return fitted.base.model(); }
};

}  // namespace reloom

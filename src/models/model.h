#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "models/parameter.h"
#include "models/settings.h"

namespace reloom {

// A model's parameters. A family's are in the order that the forward pass meets them, and those of
// multi-token prediction come last, so that the others have the same indices without them.
class Model {
 public:
  // What the settings' family builds.
  explicit Model(const Settings& settings);
  // A carried model. Its settings have no family.
  Model(std::string model_type, Settings settings, std::vector<Parameter> parameters);

  [[nodiscard]] const std::string& model_type() const { return model_type_; }
  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] bool is_carried() const { return settings_.family == nullptr; }
  // For a carried model, an error that says that `purpose` needs one.
  [[nodiscard]] const Family& family(std::string_view purpose) const;

  [[nodiscard]] int layers(Tower tower = Tower::kMain) const {
    return layers_[static_cast<size_t>(tower)];
  }
  // With those of multi-token prediction.
  [[nodiscard]] int all_layers() const { return layers() + layers(Tower::kMtp); }
  [[nodiscard]] const std::vector<Parameter>& parameters() const { return parameters_; }
  const Parameter& operator[](size_t index) const { return parameters_[index]; }

  [[nodiscard]] std::optional<size_t> find(const std::string& name) const;
  // In a layer of the main tower or of multi-token prediction.
  [[nodiscard]] std::optional<size_t> find(int layer, std::string_view local) const;
  // In the same layer as `parameter`.
  [[nodiscard]] std::optional<size_t> beside(size_t parameter, std::string_view local) const;
  [[nodiscard]] std::optional<size_t> bias_of(size_t parameter) const;
  // For a parameter that must exist.
  [[nodiscard]] size_t index(const std::string& name) const;
  [[nodiscard]] size_t index(int layer, std::string_view local) const;

  // Whether the family's head is its embedding.
  [[nodiscard]] bool is_tied() const;
  // The main tower's. A tied head is the embedding.
  [[nodiscard]] size_t embedding() const { return index("embedding"); }
  [[nodiscard]] size_t head() const { return is_tied() ? embedding() : index("head"); }

 private:
  std::string model_type_;
  Settings settings_;
  std::vector<Parameter> parameters_;
  std::unordered_map<std::string, size_t> indices_;
  std::array<int, kTowers> layers_{};
};

}  // namespace reloom

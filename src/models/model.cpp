#include "models/model.h"

#include "base/text.h"
#include "models/builder.h"
#include "models/family.h"
#include "models/modules/decoder.h"
#include "models/modules/score_head.h"

namespace reloom {

std::string parameter_name(Tower tower, int layer, std::string_view local) {
  if (layer == kNoLayer) return std::string(local);
  constexpr std::array<std::string_view, kTowers> kStarts = {"", "", "vision.", "audio."};
  return fmt::format("{}layers.{}.{}", kStarts[static_cast<size_t>(tower)], layer, local);
}

Model::Model(const Settings& settings)
    : Model(std::string(settings.family->model_type), settings, ModelBuilder::build(settings)) {}

Model::Model(std::string model_type, Settings settings, std::vector<Parameter> parameters)
    : model_type_(std::move(model_type)),
      settings_(std::move(settings)),
      parameters_(std::move(parameters)) {
  indices_.reserve(parameters_.size());
  for (size_t index = 0; const Parameter& parameter : parameters_) {
    if (!indices_.emplace(parameter.name, index++).second) {
      fail("internal error: two parameters are both {}", parameter.name);
    }
    if (parameter.module != nullptr && parameter.module->aside) continue;
    int& count = layers_[static_cast<size_t>(parameter.tower)];
    count = std::max(count, parameter.layer + 1 - (parameter.is_mtp() ? layers() : 0));
  }
}

const Family& Model::family(std::string_view purpose) const {
  if (!is_carried()) return *settings_.family;
  std::vector<std::string> known;
  for (const Family& each : families()) known.emplace_back(each.model_type);
  fail(
      "{} needs a family that Reloom knows, and this '{}' model is only carried. The families are "
      "{}",
      purpose, model_type_, join(known, ", "));
}

std::optional<size_t> Model::find(const std::string& name) const {
  const auto found = indices_.find(name);
  return found == indices_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<size_t> Model::find(int layer, std::string_view local) const {
  return find(parameter_name(Tower::kMain, layer, local));
}

std::optional<size_t> Model::beside(size_t parameter, std::string_view local) const {
  const Parameter& own = parameters_[parameter];
  return find(own.name.substr(0, own.stem).append(local));
}

std::optional<size_t> Model::bias_of(size_t parameter) const {
  return is_carried() ? std::nullopt : find(parameters_[parameter].name + ".bias");
}

size_t Model::index(const std::string& name) const {
  const std::optional<size_t> found = find(name);
  if (!found) fail("the model has no parameter {}", name);
  return *found;
}

size_t Model::index(int layer, std::string_view local) const {
  return index(parameter_name(Tower::kMain, layer, local));
}

bool Model::is_tied() const { return settings_[kTied] && has_language_head(settings_); }

}  // namespace reloom

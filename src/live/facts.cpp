#include "live/facts.h"

#include <algorithm>
#include <set>

#include "layouts/hf.h"
#include "layouts/mtp.h"
#include "layouts/shard.h"
#include "models/modules/activation.h"
#include "models/modules/hash_router.h"
#include "models/modules/mtp.h"
#include "models/modules/rope.h"

namespace reloom {

bool has_hf_names(const Model& model, std::span<const std::string> names) {
  const auto top_of = [](const std::string& name) { return name.substr(0, name.find('.')); };
  std::set<std::string> tops;
  for (const StoredTensor& tensor : hf_layout(model, {ExpertForm::kInMemory}))
    tops.insert(top_of(tensor.name));
  return std::ranges::any_of(
      names, [&](const std::string& name) { return tops.contains(top_of(unwrapped_name(name))); });
}

std::map<std::string, int> router_modules(const Model& model) {
  std::map<std::string, int> modules;
  for (const ExpertForm form : {ExpertForm::kInMemory, ExpertForm::kAutomodel}) {
    for (const StoredTensor& tensor : hf_layout(model, {form})) {
      const Parameter& parameter = model[tensor.pieces.front().parameter];
      if (parameter.use != Use::kRouter || !parameter.is_matrix()) continue;
      modules[tensor.name.substr(0, tensor.name.rfind('.'))] = parameter.layer;
    }
  }
  return modules;
}

std::map<std::string, std::string> mtp_tables(const Model& model) {
  std::map<std::string, std::string> tables;
  if (model.layers(Tower::kMtp) == 0 || !can_repeat_vocabulary(model.settings())) return tables;
  Settings settings = model.settings();
  settings.set(kMtpVocabulary, true);
  const Model repeating(settings);
  for (const Parameter& parameter : repeating.parameters()) {
    if (parameter.original) tables[parameter.name] = repeating[*parameter.original].name;
  }
  return tables;
}

std::vector<size_t> unbounded_parameters(const Model& model) {
  std::vector<size_t> found;
  for (size_t index = 0; index < model.parameters().size(); ++index) {
    if (model[index].unbounded) found.push_back(index);
  }
  return found;
}

std::vector<std::string> further_mtp(const Model& model, const Model& other) {
  std::vector<std::string> names;
  for (const Parameter& parameter : other.parameters()) {
    if (parameter.is_mtp() && parameter.layer - other.layers() >= model.layers(Tower::kMtp)) {
      names.push_back(parameter.name);
    }
  }
  return names;
}

bool has_known_experts(const Model& model) {
  const Settings& s = model.settings();
  return without_foreign_rope(s).foreign.empty() && s[kActivation] == "silu" && !s.has(kSiluLimit);
}

bool has_plain_layers(const Model& model) {
  const Family& family = model.family("its layers");
  return std::ranges::count(guessable_families(), family.class_name, &Family::class_name) > 0;
}

Settings without_foreign_rope(Settings settings) {
  settings.foreign.erase(std::string(kRopeScaling));
  settings.foreign.erase(std::string(kRotaryShare.name));
  return settings;
}

}  // namespace reloom

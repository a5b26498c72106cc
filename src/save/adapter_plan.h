#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "adapters/lora_module.h"

namespace reloom {

// A tensor that an adapter holds in full.
struct SavedTensor {
  const Slot* slot = nullptr;
  std::string name;  // With the wrappers that PEFT puts around its module.
  DType dtype = DType::kF32;
};

struct SavedTokens {
  std::string module;
  const TrainedRows* rows = nullptr;
};

// All that a converted adapter holds. It points into the adapter.
struct AdapterPlan {
  AdapterPlan(const LoneAdapter& adapter, std::string_view layout);
  AdapterPlan(const AdapterPlan&) = delete;
  AdapterPlan& operator=(const AdapterPlan&) = delete;
  ~AdapterPlan() = default;

  AdapterForm form;
  std::vector<LoraModule> modules;
  std::vector<SavedTensor> saved;
  std::vector<std::string> saved_modules;
  std::vector<SavedTokens> tokens;
  std::vector<std::string> notes;
};

// What PEFT calls the LoRA layer around each module, in their order.
std::vector<std::string> layer_names(const std::vector<LoraModule>& modules);

// Fills in what PEFT loads besides factors, once the modules are there.
void plan_saved_values(const LoneAdapter& adapter, const ChangeIndex& changes, AdapterPlan& plan);

// The text of adapter_config.json.
std::string adapter_config_text(const LoneAdapter& adapter, const AdapterPlan& plan);

// The value with the most weight, and the first of those.
template <typename T>
T weightiest(const std::map<T, int64_t>& weights) {
  auto best = weights.begin();
  for (auto entry = weights.begin(); entry != weights.end(); ++entry) {
    if (entry->second > best->second) best = entry;
  }
  return best->first;
}

}  // namespace reloom

#include "open/deepspeed_frozen.h"

#include <algorithm>
#include <array>
#include <set>
#include <string>
#include <string_view>

#include "containers/torch_values.h"
#include "layouts/shard.h"
#include "models/tensor_names.h"

namespace reloom::deepspeed {
namespace {

// No norm is here, since some have no weights and some are an Identity.
constexpr auto kModulesWithWeights = std::to_array<std::string_view>(
    {"q_proj",          "k_proj",       "v_proj",    "o_proj",  "qkv_proj", "out_proj", "gate_proj",
     "up_proj",         "gate_up_proj", "down_proj", "in_proj", "c_attn",   "c_proj",   "c_fc",
     "query_key_value", "dense",        "fc1",       "fc2",     "experts",  "lm_head"});

bool must_have_weights(const std::string& module) {
  const std::string_view last = std::string_view{module}.substr(module.rfind('.') + 1);
  return std::ranges::find(kModulesWithWeights, last) != kModulesWithWeights.end() ||
         is_embedding_name(module + ".weight");
}

}  // namespace

bool has_emptied_module(const pickle::Value& state_dict, const Container& tensors) {
  if (state_dict.kind != pickle::Kind::kInstance) return false;  // A plain dict lists no modules.
  const pickle::Value modules = find_field(state_dict, "_metadata");
  if (!is_dict(modules)) return false;
  std::set<std::string> names;
  for (const auto& [name, tensor] : tensors) names.insert(unwrapped_name(name));
  const auto is_empty = [&](std::string_view module) {
    const std::string prefix = std::string{module} + ".";
    const auto next = names.lower_bound(prefix);
    return next == names.end() || !next->starts_with(prefix);
  };
  return std::ranges::any_of(dict_entries(modules), [&](const DictEntry& entry) {
    const std::string module = unwrapped_name(tensor_name(entry.key));
    // Only a layer with modules inside counts, since an activation may have a number too.
    const std::string_view layer = layer_of(module);
    return (!layer.empty() && is_empty(layer)) || (must_have_weights(module) && is_empty(module));
  });
}

}  // namespace reloom::deepspeed

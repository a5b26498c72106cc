#include "models/family.h"

#include <algorithm>
#include <array>

#include "base/choice.h"
#include "base/json.h"

namespace reloom {
namespace {

std::int64_t read_from(std::int64_t least, const Json& config, std::string_view key) {
  constexpr std::int64_t kLargest = 1 << 24;
  const auto size = required_value<std::int64_t>(config, key);
  if (size < least || size > kLargest) {
    fail("'{}' is {}, outside {} to {}", key, size, least, kLargest);
  }
  return size;
}

}  // namespace

bool Family::allows(ExpertForm form) const {
  return std::ranges::find(expert_forms, form) != expert_forms.end();
}

std::span<const Family* const> families() {
  static const std::array all = {&kGptOss,  &kQwen3Moe,   &kLlama,  &kQwen2,  &kQwen3,
                                 &kMixtral, &kDeepSeekV3, &kKimiK2, &kGlm4Moe};
  return all;
}

const Family& find_family(std::string_view model_type) {
  std::vector<std::string> names;
  for (const Family* family : families()) {
    if (family->model_type == model_type) return *family;
    names.emplace_back(family->model_type);
  }
  fail("unsupported model_type '{}'; the supported families are {}", model_type, join(names, ", "));
}

std::int64_t read_size(const Json& config, std::string_view key) {
  return read_from(1, config, key);
}

std::int64_t read_count(const Json& config, std::string_view key) {
  return read_from(0, config, key);
}

std::int64_t read_expert_count(const Json& config) {
  if (find_value(config, "num_local_experts") == nullptr) return read_size(config, "num_experts");
  const std::int64_t count = read_size(config, "num_local_experts");
  const auto other = optional_value<std::int64_t>(config, "num_experts").value_or(count);
  if (other != count) fail("'num_experts' is {} but 'num_local_experts' is {}", other, count);
  return count;
}

void require_silu(const Json& config) {
  choose<bool>("hidden_act", optional_value<std::string>(config, "hidden_act").value_or("silu"),
               {{"silu", true}, {"swish", true}});
}

void read_layer_types(const Json& config, Architecture& architecture) {
  const Json* types = find_value(config, "layer_types");
  if (types == nullptr) return;
  if (!types->is_array() || types->size() != architecture.layers.size()) {
    fail("'layer_types' should list {} layers, as 'num_hidden_layers' says, but is {}",
         architecture.layers.size(), json_brief(*types));
  }
  for (size_t layer = 0; layer < types->size(); ++layer) {
    architecture.layers[layer].sliding =
        choose<bool>("layer type", json_as<std::string>((*types)[layer], "layer_types"),
                     {{"full_attention", false}, {"sliding_attention", true}});
  }
}

Json layer_types(const Architecture& architecture) {
  Json types = Json::array();
  for (const LayerRole& role : architecture.layers) {
    types.push_back(role.sliding ? "sliding_attention" : "full_attention");
  }
  return types;
}

}  // namespace reloom

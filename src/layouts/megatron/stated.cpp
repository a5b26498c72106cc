#include "layouts/megatron/stated.h"

#include <algorithm>

#include "base/error.h"
#include "layouts/megatron/hybrid.h"
#include "layouts/megatron/unsupported.h"
#include "models/comparing.h"
#include "models/family.h"
#include "models/launch.h"
#include "models/modules/attention.h"
#include "models/modules/moe.h"
#include "models/modules/rope.h"

namespace reloom {
namespace {

// The config with its rope entry spread out under the names that settings have.
Json flattened(const Json& config) {
  Json flat = config;
  // As in transformers 5, rope_scaling wins.
  const Json* rope = find_value(config, kRopeScaling);
  if (rope == nullptr) rope = find_value(config, "rope_parameters");
  if (rope == nullptr) return flat;
  if (!rope->is_object()) fail("the rope settings should be an object, not {}", json_brief(*rope));
  if (const Json* type = find_value(*rope, "type")) flat[kRopeType.name] = *type;
  for (const auto& [key, value] : rope->items()) {
    const bool top_level = key == kTheta.name || key == kRotaryShare.name;
    if (!value.is_null()) flat[top_level ? key : fmt::format("{}.{}", kRopeScaling, key)] = value;
  }
  return flat;
}

void settle_rope(Settings& stated) {
  if (stated[kRotaryShare] != 1) {
    fail("partial_rotary_factor is read only from a whole config, with its model_type");
  }
  Rope rope = rope_of(stated);
  if (!rope.attention_factor && !rope.mscale && !rope.mscale_all_dim) return;
  if (!stated.has(kRopeFactor)) fail_missing_key(kRopeFactor.name);
  rope.scaling = Rope::Scaling::kYarn;
  stated.set_value(kAttentionFactor, attention_factor_effect(rope.factor, rope.magnitude()));
  stated.set(kMscale, megatron_mscale(rope));
  stated.set(kMscaleAllDim, rope.mscale_all_dim.value_or(0));
}

void add_patterns(const Json& config, std::optional<int64_t> layers, Settings& stated) {
  if (const Json* types = find_value(config, kLayerTypes.name)) {
    if (!types->is_array()) fail("layer_types should be a list, not {}", json_brief(*types));
    PerLayer pattern;
    for (const Json& type : *types) {
      if (type != "sliding_attention" && type != "full_attention") {
        fail("layer_types has {}, which is not supported", json_brief(type));
      }
      pattern.push_back(type == "sliding_attention" ? kSlidingAttention : kFullAttention);
    }
    stated.set(kLayerTypes, pattern);
  }
  const Json* dense = find_value(config, kMoeLayers.name);
  const auto step = optional_value<int64_t>(config, "decoder_sparse_step");
  if (!layers || (dense == nullptr && !step)) return;
  if (step.value_or(1) < 1) fail("decoder_sparse_step should be positive, not {}", *step);
  PerLayer pattern;
  for (int64_t i = 0; i < *layers; ++i) {
    const bool listed = dense != nullptr && std::count(dense->begin(), dense->end(), i) > 0;
    pattern.push_back(!listed && (i + 1) % step.value_or(1) == 0 ? 1 : 0);
  }
  stated.set(kMoeLayers, pattern);
}

}  // namespace

Settings stated_by_fields(const Json& trainers, const Family* family) {
  Json fields = fields_by_own_layers(trainers, family);
  const std::vector<const Module*> modules = modules_to_compare(family);
  for (const Module* module : modules) {
    if (module->respell != nullptr) module->respell(fields);
  }
  refuse_unclaimed_fields(fields, family);
  const std::vector<SettingRow> rows = setting_rows(family);
  Settings stated;
  stated.family = family;
  for (const SettingRow& row : rows) {
    if (!row.field.empty()) copy_setting(fields, row.field, *row.setting, stated);
  }
  // That follows only if these fields describe the layers at all.
  const bool whole = stated.has(kLayers);
  for (const SettingRow& row : rows) {
    if (whole && row.is(SettingRow::kOffIfAbsent) && !stated.has(*row.setting)) {
      stated.set_value(*row.setting, row.setting->off_value());
    }
  }
  for (const Module* module : modules) {
    if (module->read_fields != nullptr) module->read_fields(fields, stated);
  }
  read_layer_symbols(fields, stated);
  // Trainers also store the sizes of features that are off, and those say nothing.
  for (const SettingRow& row : rows) {
    const bool idle = !row.field.empty() && !row.is(SettingRow::kKept) && !row.when(stated);
    if (whole && idle) stated.erase(*row.setting);
  }
  return stated;
}

Settings stated_by_partial_config(const Json& config, std::optional<int64_t> layers) {
  const Json flat = flattened(config);
  Settings stated;
  for (const SettingRow& row : setting_rows(nullptr)) {
    if (row.setting->type == AnySetting::Type::kPerLayer) continue;
    copy_setting(flat, row.setting->name, *row.setting, stated);
  }
  copy_setting(config, "num_local_experts", kExperts, stated);
  copy_setting(config, kQkvBias.name, kOutputBias, stated);
  if (stated.has(kLayers)) layers = checked_layer_count(stated[kLayers]);
  settle_rope(stated);
  add_patterns(config, layers, stated);
  return stated;
}

}  // namespace reloom

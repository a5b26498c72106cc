#include "models/modules/two_layer_types.h"

#include <algorithm>

#include "base/checked.h"
#include "base/error.h"
#include "base/made_once.h"
#include "models/module.h"

namespace reloom {
namespace {

constexpr const char* kSlidingBaseField = "sliding_window_rope_base";

PerLayer types_in_turn(int64_t sliding, int64_t full, int64_t layers) {
  PerLayer types(static_cast<size_t>(layers));
  for (int64_t layer = 0; int64_t & type : types) {
    type = layer++ % checked_add(sliding, full) < sliding ? kSlidingAttention : kFullAttention;
  }
  return types;
}

Json sliding_layers_of(const Json& pattern, std::string_view name, int64_t layers) {
  if (!pattern.is_array()) return pattern;
  if (name == "interleaved_attn_pattern" && pattern.size() == 2 && pattern[0].is_number()) {
    const auto sliding = json_as<int64_t>(pattern[0], name);
    const auto full = json_as<int64_t>(pattern[1], name);
    if (sliding < 0 || full < 0 || (sliding == 0 && full == 0)) {
      fail("{} is {}, which counts no layers", name, json_brief(pattern));
    }
    return types_in_turn(sliding, full, layers);
  }
  Json list = Json::array();
  for (const Json& type : pattern) {
    list.push_back(type.is_string() ? Json(type == "sliding_attention") : type);
  }
  return list;
}

void check_sliding_rope(const Settings& s) {
  for (int layer = 0; layer < s[kLayers]; ++layer) {
    if (const int64_t rotated = rotary_dim_in(s, layer); rotated % 2 != 0) {
      fail("layer {} rotates {} values of a head, but rotary embeddings need an even number", layer,
           rotated);
    }
  }
}

void read_sliding_rope(const Json& fields, Settings& stated) {
  copy_setting(fields, kSlidingBaseField, kSlidingTheta, stated);
  if (!stated.has(kLayers)) return;
  stated.set(kSlidingRotaryShare, stated[kRotaryShare]);
  stated.set(kSlidingRopeFactor, 1);
  stated.set(kTurningShare, 1);
}

}  // namespace

void rename_field(Json& fields, const char* from, const char* to) {
  if (const Json* value = find_value(fields, from)) fields[to] = Json(*value);
  fields.erase(from);
}

void respell_layer_types(Json& fields, const char* pattern) {
  // A single base is the sliding layers', which a live model was built with before it got both.
  const Json bases = fields.value("rotary_base", Json());
  fields.erase("rotary_base");
  if (bases.is_array() && bases.size() == 2) {
    fields.update({{kSlidingBaseField, bases[0]}, {"rotary_base", bases[1]}});
  }
  if (const Json* window = find_value(fields, "window_size"); window && window->is_number()) {
    const auto size = json_as<int64_t>(*window, "window_size");
    if (size < 1) fail("window_size should be positive, not {}", size);
    fields["window_size"] = {size - 1, 0};
  }
  const auto layers = optional_value<int64_t>(fields, "num_layers");
  if (const Json* types = find_value(fields, pattern); types != nullptr && layers) {
    fields["window_attn_skip_freq"] =
        sliding_layers_of(*types, pattern, checked_layer_count(*layers));
  }
  if (const auto stretch = optional_value<double>(fields, "seq_len_interpolation_factor");
      stretch.value_or(1) != 1) {
    refuse_field("seq_len_interpolation_factor", *stretch, "scaled RoPE in sliding layers too");
  }
}

void write_layer_types(const Settings& settings, Launch& launch) {
  const Settings& s = settings;
  launch.fields["rotary_base"] = {s.find(kSlidingTheta).value_or(s[kTheta]), s[kTheta]};
  if (s[kWindow] > 0) launch.fields["window_size"] = s[kWindow];
  launch.fields.erase("window_attn_skip_freq");
  launch.fields.erase("seq_len_interpolation_factor");
  launch.beyond_flags.emplace_back("a RoPE for each type of layer");
  launch.beyond_provider = true;
}

Json interleaved_pattern(const Settings& settings) {
  const PerLayer types = settings[kLayerTypes];
  const auto first_full = std::ranges::find(types, kFullAttention);
  const std::pair<int64_t, int64_t> own = {
      first_full - types.begin(),
      std::find(first_full, types.end(), kSlidingAttention) - first_full};
  for (const auto& [sliding, full] : {{5, 1}, own}) {
    if (types == types_in_turn(sliding, full, settings[kLayers])) return {sliding, full};
  }
  Json names = Json::array();
  for (const int64_t type : types) names.push_back(kLayerTypeNames.at(type));
  return names;
}

void require_rope_of_provider(const Settings& settings, bool may_be_linear, Launch& launch) {
  const Settings& s = settings;
  const std::string type = s[kRopeType];
  refuse_ignored(type != "default" && (type != "linear" || !may_be_linear),
                 fmt::format("{} scaling of RoPE", type), launch);
  if (!has_sliding_layers(s)) return;
  refuse_ignored(s[kSlidingRopeFactor] != 1, "the factor of the sliding layers' RoPE", launch);
  refuse_ignored(s[kSlidingRotaryShare] != s[kRotaryShare],
                 "the sliding layers' own partial_rotary_factor", launch);
}

void refuse_ignored(bool has, std::string_view what, Launch& launch) {
  if (!has) return;
  launch.refusals.push_back(
      fmt::format("Megatron-Bridge's model would ignore {}, and so compute something else", what));
}

const Module& modules::sliding_rope() {
  return made_once([] {
    return Module{
        .name = "RoPE by layer type",
        .check = check_sliding_rope,
        .settings = {{.setting = &kSlidingTheta, .when = has_sliding_layers},
                     {.setting = &kSlidingRotaryShare, .when = has_sliding_layers},
                     {.setting = &kSlidingRopeFactor, .when = has_sliding_layers},
                     {&kTurningShare}},
        .read_fields = read_sliding_rope,
    };
  });
}

}  // namespace reloom

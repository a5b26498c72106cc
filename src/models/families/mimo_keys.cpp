#include "models/families/mimo_keys.h"

#include <array>

#include "base/error.h"
#include "models/config.h"

namespace reloom {
namespace {

constexpr const char* kMakersWindowKey = "sliding_window_size";
constexpr const char* kMlpTypesKey = "mlp_layer_types";

// The makers' list of a 0 or a 1 for each layer, in words. Without it, a layer has a 1 by that
// rule.
Json named_layers(const Json& config, const char* name, std::array<const char*, 2> words,
                  bool (*usual)(int64_t layer)) {
  const int64_t layers = checked_layer_count(read_size(config, kLayers.name));
  const Json* list = find_value(config, name);
  if (list != nullptr && (!list->is_array() || std::ssize(*list) != layers)) {
    fail("'{}' should list {} layers, as 'num_hidden_layers' says, but is {}", name, layers,
         json_brief(*list));
  }
  Json named = Json::array();
  for (int64_t layer = 0; layer < layers; ++layer) {
    const bool one = list == nullptr ? usual(layer) : json_as<int64_t>((*list)[layer], name) != 0;
    named.push_back(words[one ? 1 : 0]);
  }
  return named;
}

// With transformers' keys, where they are absent, from the makers' or by default.
Json in_transformers_spelling(Json config) {
  const auto lacks = [&](std::string_view name) { return find_value(config, name) == nullptr; };
  const auto real = [&](std::string_view name, double usual) {
    return optional_value<double>(config, name).value_or(usual);
  };
  if (lacks(kLayerTypes.name)) {
    config[kLayerTypes.name] =
        named_layers(config, "hybrid_layer_pattern", {"full_attention", "sliding_attention"},
                     [](int64_t layer) { return layer != 0 && (layer + 1) % 6 != 0; });
  }
  if (lacks(kMlpTypesKey)) {
    config[kMlpTypesKey] = named_layers(config, "moe_layer_freq", {"dense", "sparse"},
                                        [](int64_t layer) { return layer != 0; });
  }
  // transformers 5 saves the makers' config with one object, which holds the full layers' keys.
  for (const char* name : {"rope_scaling", "rope_parameters"}) {
    const Json rope = config.value(name, Json());
    if (!rope.is_object() || rope.value("rope_type", rope.value("type", Json())) != "default")
      continue;
    config.erase(name);
    for (const std::string_view key : {kTheta.name, kRotaryShare.name}) {
      if (const Json* value = find_value(rope, key); value != nullptr && lacks(key))
        config[key] = *value;
    }
  }
  const double share = real(kRotaryShare.name, 0.334);
  config["default_rope"] = {
      {"full_attention", {{kTheta.name, real(kTheta.name, 5e6)}, {kRotaryShare.name, share}}},
      {"sliding_attention",
       {{kTheta.name, real("swa_rope_theta", 1e4)}, {kRotaryShare.name, share}}}};
  if (lacks(kNormEps.name)) config[kNormEps.name] = real("layernorm_epsilon", 1e-5);
  if (lacks(kSlidingKvHeads.name))
    config[kSlidingKvHeads.name] = 2 * read_size(config, kKvHeads.name);
  for (const Positive* scale : {&kRoutedScale, &kValueScale}) {
    if (lacks(scale->name)) config[scale->name] = 1;
  }
  return config;
}

void read_mimo_window(const Json& config, Settings& s) {
  s.set(kWindowBesideSelf, find_value(config, kMakersWindowKey) != nullptr);
  s.set(kWindow, read_size(config, s[kWindowBesideSelf] ? kMakersWindowKey : kWindow.name));
}

void write_mimo_window(const Settings& s, Json& config) {
  if (s[kWindow] == 0) return;
  // No value of the makers' key means the same window to them and to transformers, so none is
  // added.
  if (s[kWindowBesideSelf] && config.value(kMakersWindowKey, Json()) == s[kWindow]) return;
  config[kWindow.name] = s[kWindow];
  config.erase(kMakersWindowKey);
  if (s[kWindowBesideSelf]) config[kMakersWindowKey] = s[kWindow];
}

// What the makers' keys must be for that model.
Json makers_keys(const Settings& s) {
  Json keys = {{"hybrid_layer_pattern", s[kLayerTypes]},
               {"moe_layer_freq", s[kMoeLayers]},
               {"layernorm_epsilon", s[kNormEps]}};
  if (has_foreign_rope(s)) return keys;
  keys.update({{kTheta.name, s[kTheta]}, {kRotaryShare.name, s[kRotaryShare]}});
  if (has_sliding_layers(s)) keys["swa_rope_theta"] = s[kSlidingTheta];
  return keys;
}

// Where the spellings disagree, engines and transformers compute different things.
void compare_spellings(const Json& config, Settings& s) {
  const Json wanted = makers_keys(s);
  for (const auto& [name, value] : wanted.items()) {
    const Json* stated = find_value(config, name);
    if (stated == nullptr) continue;
    const bool same = name == kRotaryShare.name
                          ? plain_rotary_share(s[kHeadDim], json_as<double>(*stated, name)) == value
                          : *stated == value;
    if (!same) s.foreign[name] = foreign_text(*stated);
  }
}

void write_makers_keys(const Settings& s, Json& config) {
  // Engines then fail for want of these keys, and do not compute another RoPE.
  const bool plain = !has_foreign_rope(s) && s[kRopeType] == "default" && s[kTurningShare] == 1 &&
                     s[kSlidingRopeFactor] == 1 && s[kSlidingRotaryShare] == s[kRotaryShare];
  if (!plain) return;
  Json keys = makers_keys(s);
  for (const auto& entry : s.foreign) keys.erase(entry.first);
  config.update(keys);
  config.update({{"swa_num_attention_heads", s[kHeads]},
                 {"swa_head_dim", s[kHeadDim]},
                 {"swa_v_head_dim", s[kValueWidth]},
                 {"add_swa_attention_sink_bias", true},
                 {"add_full_attention_sink_bias", false}});
}

}  // namespace

ConfigRow in_both_spellings(const std::vector<ConfigRow>& rows) {
  const ConfigRow all = all_of({all_of(rows),
                                {read_mimo_window, write_mimo_window},
                                {compare_spellings, write_makers_keys}});
  return {[all](const Json& config, Settings& s) { all.read(in_transformers_spelling(config), s); },
          all.write};
}

std::string beyond_mimo(const Json& config) {
  Json keys = parse_json(find_family("mimo_v2_flash")->defaults);
  keys.update(config);
  const Json described = {{"swa_num_attention_heads", keys.value(kHeads.name, Json())},
                          {"swa_head_dim", keys.at(kHeadDim.name)},
                          {"swa_v_head_dim", keys.at("v_head_dim")},
                          {"add_swa_attention_sink_bias", true},
                          {"add_full_attention_sink_bias", false},
                          {"n_shared_experts", 0},
                          {"attention_projection_layout", "split"}};
  return first_departure(keys, described.dump());
}

}  // namespace reloom

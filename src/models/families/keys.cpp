#include "base/choice.h"
#include "models/config.h"
#include "models/families/rows.h"

namespace reloom {
namespace {

using Type = AnySetting::Type;

SettingValue read_value(const AnySetting& setting, const Json& config, std::string_view name) {
  if (setting.type == Type::kSwitch) return is_on(config, name);
  if (setting.type == Type::kSize) return read_size(config, name);
  if (setting.type == Type::kCount) return read_count(config, name);
  if (setting.type == Type::kPositive) return read_positive(config, name);
  const Json* value = find_value(config, name);
  if (value == nullptr) fail_missing_key(name);
  return setting.parse(*value, name);
}

SettingValue read_any(const AnySetting& setting, const Json& config,
                      std::vector<std::string_view> names) {
  const std::string_view usual = names.front();
  std::erase_if(names, [&](std::string_view name) { return find_value(config, name) == nullptr; });
  SettingValue value = read_value(setting, config, names.empty() ? usual : names.front());
  for (const std::string_view name : names) {
    if (const SettingValue other = read_value(setting, config, name); other != value) {
      fail("'{}' is {} but '{}' is {}", names.front(), setting.text(value), name,
           setting.text(other));
    }
  }
  return value;
}

void read_heads(const Json& config, Settings& s) {
  const auto size_or = [&](const Size& setting, int64_t derived) {
    const bool stated = find_value(config, setting.name) != nullptr;
    s.set(setting, stated ? read_size(config, setting.name) : derived);
  };
  size_or(kKvHeads, s[kHeads]);
  size_or(kHeadDim, s[kHidden] / s[kHeads]);
}

const Json* find_layer_list(const Json& config, std::string_view name, const Settings& s) {
  const Json* list = find_value(config, name);
  if (list != nullptr && (!list->is_array() || std::ssize(*list) != s[kLayers])) {
    fail("'{}' should list {} layers, as 'num_hidden_layers' says, but is {}", name, s[kLayers],
         json_brief(*list));
  }
  return list;
}

void read_layer_types(const Json& config, LayerType other, Settings& s) {
  const Json* types = find_layer_list(config, kLayerTypes.name, s);
  if (types == nullptr) return;
  PerLayer pattern;
  for (const Json& type : *types) {
    pattern.push_back(
        choose<LayerType>("layer type", json_as<std::string>(type, kLayerTypes.name),
                          {{"full_attention", kFullAttention}, {kLayerTypeNames[other], other}}));
  }
  s.set(kLayerTypes, pattern);
}

}  // namespace

ConfigRow key(const AnySetting& setting, std::string_view keys) {
  const std::vector names = keys.empty() ? std::vector{setting.name} : words_of(keys);
  return {[=](const Json& config, Settings& s) {
            s.set_value(setting, read_any(setting, config, names));
          },
          [=](const Settings& s, Json& config) {
            for (const std::string_view name : names) config.erase(name);
            config[names.front()] = as_json(s.value(setting));
          }};
}

ConfigRow fixed(const AnySetting& setting, SettingValue value) {
  return {
      [setting, held = std::move(value)](const Json&, Settings& s) { s.set_value(setting, held); }};
}

ConfigRow only(std::string_view name, std::string_view json, bool written) {
  return {[=](const Json& config, Settings& s) {
            const Json* value = find_value(config, name);
            if (value != nullptr && *value != parse_json(json)) {
              s.foreign[std::string(name)] = foreign_text(*value);
            }
          },
          [=](const Settings& s, Json& config) {
            if (written && !s.foreign.contains(std::string(name))) config[name] = parse_json(json);
          }};
}

std::string first_departure(const Json& config, std::string_view usual) {
  const Json values = parse_json(usual);
  for (const auto& item : values.items()) {
    const Json* value = find_value(config, item.key());
    if (value != nullptr && *value != item.value()) {
      return fmt::format("'{}' as {}", item.key(), json_brief(*value));
    }
  }
  return {};
}

ConfigRow all_of(const std::vector<ConfigRow>& rows) {
  return {[rows](const Json& config, Settings& s) {
            for (const ConfigRow& row : rows) {
              if (row.read) row.read(config, s);
            }
          },
          [rows](const Settings& s, Json& config) {
            for (const ConfigRow& row : rows) {
              if (row.write) row.write(s, config);
            }
          }};
}

ConfigRow within(std::string_view name, std::string_view defaults,
                 const std::vector<ConfigRow>& rows) {
  const ConfigRow all = all_of(rows);
  return {[=](const Json& config, Settings& s) {
            const Json* own = find_value(config, name);
            if (own == nullptr) fail_missing_key(name);
            if (!own->is_object()) fail("'{}' should be an object, not {}", name, json_brief(*own));
            Json keys = parse_json(defaults);
            keys.update(*own);
            in_context(name, [&] { all.read(keys, s); });
          },
          [=](const Settings& s, Json& config) {
            Json& own = config[name];
            if (!own.is_object()) own = Json::object();
            all.write(s, own);
          }};
}

ConfigRow decoder_keys() {
  const auto start_patterns = [](const Json&, Settings& s) {
    checked_layer_count(s[kLayers]);
    s.set(kMoeLayers, in_every_layer(s, 0));
    s.set(kLayerTypes, in_every_layer(s, kFullAttention));
  };
  return all_of({key(kLayers),
                 {start_patterns},
                 key(kVocab),
                 key(kHidden),
                 key(kDenseWidth),
                 key(kMaxPositions),
                 key(kNormEps),
                 key(kTied)});
}

ConfigRow head_keys() {
  return all_of({key(kHeads), {read_heads, all_of({key(kKvHeads), key(kHeadDim)}).write}});
}

ConfigRow silu() {
  return {[](const Json& config, Settings& s) {
            const auto name = optional_value<std::string>(config, "hidden_act").value_or("silu");
            if (name != "silu" && name != "swish") s.foreign["hidden_act"] = Json(name).dump();
          },
          [](const Settings&, Json& config) { config.emplace("hidden_act", "silu"); }};
}

ConfigRow llama_keys() { return all_of({decoder_keys(), head_keys(), rope_keys(), silu()}); }

ConfigRow attention_bias() { return all_of({key(kOutputBias, kQkvBias.name), key(kQkvBias)}); }

ConfigRow window_everywhere() {
  return {[](const Json& config, Settings& s) {
            if (find_value(config, kWindow.name) == nullptr) return;
            s.set(kWindow, read_size(config, kWindow.name));
            s.set(kLayerTypes, in_every_layer(s, kSlidingAttention));
          },
          [](const Settings& s, Json& config) {
            config[kWindow.name] = s[kWindow] == 0 ? Json() : Json(s[kWindow]);
          }};
}

ConfigRow layer_types(Condition needed, LayerType other) {
  return {[other](const Json& config, Settings& s) { read_layer_types(config, other, s); },
          [needed](const Settings& s, Json& config) {
            if (!needed(s) && !config.contains(kLayerTypes.name)) return;
            Json& types = config[kLayerTypes.name] = Json::array();
            for (const int64_t type : s[kLayerTypes]) types.push_back(kLayerTypeNames.at(type));
          }};
}

ConfigRow mlp_layer_types() {
  static constexpr const char* kKey = "mlp_layer_types";
  return {[](const Json& config, Settings& s) {
            const Json* types = find_layer_list(config, kKey, s);
            if (types == nullptr) return;
            PerLayer pattern;
            for (const Json& type : *types) {
              pattern.push_back(choose<MlpType>("MLP type", json_as<std::string>(type, kKey),
                                                {{"dense", kDenseMlp}, {"sparse", kExpertMlp}}));
            }
            s.set(kMoeLayers, pattern);
          },
          [](const Settings& s, Json& config) {
            Json& types = config[kKey] = Json::array();
            for (const int64_t type : s[kMoeLayers]) {
              types.push_back(type == kExpertMlp ? "sparse" : "dense");
            }
          }};
}

ConfigRow experts_everywhere(std::string_view count_keys) {
  return all_of({{[](const Json&, Settings& s) { s.set(kMoeLayers, in_every_layer(s, 1)); }},
                 key(kExperts, count_keys),
                 key(kExpertWidth, kDenseWidth.name),
                 key(kExpertsPerToken)});
}

}  // namespace reloom

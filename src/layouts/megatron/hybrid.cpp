#include "layouts/megatron/hybrid.h"

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "base/text.h"
#include "models/family.h"
#include "models/launch.h"
#include "models/modules/attention.h"
#include "models/modules/mlp.h"

namespace reloom {
namespace {

using Hybrid = FamilyInMegatron::Hybrid;

constexpr const char* kPatternField = "hybrid_layer_pattern";
constexpr const char* kOlderPatternField = "hybrid_override_pattern";
constexpr const char* kSymbolsField = "layer_symbols";
// It has an entry for each of Megatron's layers, which counts only in a mixer's.
constexpr const char* kWindowsField = "window_attn_skip_freq";

std::optional<std::string> stated_pattern(const Json& fields) {
  const auto pattern = optional_value<std::string>(fields, kPatternField);
  return pattern ? pattern : optional_value<std::string>(fields, kOlderPatternField);
}

// The main model's, without the bars between pipeline stages.
std::string main_symbols(std::string_view pattern) {
  std::string symbols(pattern.substr(0, pattern.find('/')));
  std::erase(symbols, '|');
  return symbols;
}

bool has_symbol(const Module& module, std::string_view symbols) {
  return symbols.find_first_of(module.symbols) != std::string_view::npos;
}

// Null if the family has no such layer.
const Module* module_of_symbol(const Family& family, char symbol) {
  const auto found = std::ranges::find_if(family.modules, [&](const Module* module) {
    return has_symbol(*module, {&symbol, 1});
  });
  return found == family.modules.end() ? nullptr : *found;
}

std::vector<std::string> symbols_by_layer(std::string_view pattern, const Family& family) {
  const auto refuse = [&](std::string_view why) {
    refuse_field(kPatternField, pattern, fmt::format("{} {}", family.model_type, why));
  };
  const bool doubled = family.megatron.hybrid == Hybrid::kDoubled;
  const auto is_mlp_symbol = [&](char symbol) {
    return module_of_symbol(family, symbol)->meaning.kinds == &kMoeLayers;
  };
  std::vector<std::string> layers;
  for (const char symbol : main_symbols(pattern)) {
    if (module_of_symbol(family, symbol) == nullptr) {
      refuse(printable(fmt::format("has no layer '{}'", symbol)));
    }
    if (!doubled || !is_mlp_symbol(symbol) || layers.empty()) layers.emplace_back();
    layers.back() += symbol;
  }
  const auto is_pair = [&](const std::string& layer) {
    return layer.size() == 2 && !is_mlp_symbol(layer[0]);
  };
  if (doubled && !std::ranges::all_of(layers, is_pair)) refuse("has one MLP after each mixer");
  checked_layer_count(std::ssize(layers));
  return layers;
}

std::string symbols_of(const Settings& s, int layer) {
  std::string symbols;
  for (const Module* module : s.family->modules) {
    if (module->symbols.empty() || !module->in_layer(s, layer)) continue;
    if (module->extends) symbols.pop_back();
    symbols += module->symbol == nullptr ? module->symbols.front() : module->symbol(s, layer);
  }
  return symbols;
}

}  // namespace

bool is_hybrid(const Model& model, LayerKeys keys) {
  const Hybrid hybrid = model.family("Megatron").megatron.hybrid;
  const bool by_layer = keys == LayerKeys::kPerLayer || keys == LayerKeys::kSingleton;
  return hybrid == Hybrid::kOneModuleALayer || (hybrid == Hybrid::kDoubled && by_layer);
}

bool has_stated_layers(const Json& fields, const Family& family) {
  return std::ranges::all_of(main_symbols(stated_pattern(fields).value_or("")), [&](char symbol) {
    return module_of_symbol(family, symbol) != nullptr;
  });
}

Json fields_by_own_layers(const Json& fields, const Family* family) {
  const std::optional<std::string> pattern = stated_pattern(fields);
  if (!pattern || family == nullptr || family->megatron.hybrid == Hybrid::kNo) return fields;
  const std::vector<std::string> layers = symbols_by_layer(*pattern, *family);
  const size_t step = layers.front().size();
  Json own = fields;
  for (const char* field : {kPatternField, kOlderPatternField, "is_hybrid_model"}) own.erase(field);
  own["num_layers"] = layers.size();
  own[kSymbolsField] = layers;
  for (const Module* module : modules_to_compare(family)) {
    if (module->meaning.field.empty()) continue;
    Json& list = own[module->meaning.field] = Json::array();  // The pattern overrides it.
    for (const std::string& layer : layers) list.push_back(has_symbol(*module, layer) ? 1 : 0);
  }
  if (const Json* windows = find_value(fields, kWindowsField)) {
    const PerLayer all =
        read_pattern(*windows, kWindowsField, std::ssize(layers) * static_cast<int64_t>(step),
                     all_but_each_last);
    Json& list = own[kWindowsField] = Json::array();
    for (size_t layer = 0; layer < all.size(); layer += step) list.push_back(all[layer]);
  }
  return own;
}

void read_layer_symbols(const Json& fields, Settings& stated) {
  const Json* layers = find_value(fields, kSymbolsField);
  if (layers == nullptr || stated.family == nullptr) return;
  PerLayer mixers = stated[kLayerTypes];
  mixers.resize(layers->size());
  PerLayer mlps(layers->size(), kNoMlp);
  for (size_t layer = 0; layer < mlps.size(); ++layer) {
    const auto symbols = json_as<std::string>(layers->at(layer), kSymbolsField);
    for (const Module* module : stated.family->modules) {
      const SymbolMeaning& meaning = module->meaning;
      if (meaning.kinds == nullptr || !has_symbol(*module, symbols)) continue;
      const bool is_mlp = meaning.kinds == &kMoeLayers;
      (is_mlp ? mlps : mixers)[layer] = meaning.kind;
      if (is_mlp && symbols.size() == 1) mixers[layer] = kNoMixer;
    }
  }
  stated.set(kLayerTypes, mixers);
  stated.set(kMoeLayers, mlps);
}

void write_hybrid_fields(const Model& model, Launch& launch) {
  const Settings& s = model.settings();
  std::string pattern;
  for (int layer = 0; layer < model.layers(); ++layer) pattern += symbols_of(s, layer);
  Json& fields = launch.fields;
  fields["num_layers"] = pattern.size();
  const bool doubled = s.family->megatron.hybrid == Hybrid::kDoubled;
  for (const Module* module : modules_to_compare(s.family)) {
    const std::string_view field = module->meaning.field;
    if (field.empty()) continue;
    fields.erase(field);
    if (!doubled || !module->when(s)) continue;
    for (const char symbol : pattern) {
      fields[field].push_back(has_symbol(*module, {&symbol, 1}) ? 1 : 0);
    }
  }
  if (const Json* windows = find_value(fields, kWindowsField); windows != nullptr && doubled) {
    if (!windows->is_array()) fail("internal error: {} must be a list here", kWindowsField);
    Json list = Json::array();
    for (const Json& entry : *windows) list.insert(list.end(), {entry, 0});
    fields[kWindowsField] = std::move(list);
  }
  for (int layer = model.layers(); layer < model.all_layers(); ++layer) {
    pattern += "/" + symbols_of(s, layer);
  }
  fields.update({{kPatternField, pattern}, {"is_hybrid_model", true}});
  launch.provider.erase("transformer_layer_spec");
  launch.provider.emplace("_target_",
                          "megatron.bridge.models.hybrid.hybrid_provider.HybridModelProvider");
  if (launch.flavor != MegatronFlavor::kMegatron || !launch.beyond_flags.empty()) return;
  launch.notes.emplace_back(
      "these flags are for Megatron-LM's pretrain_hybrid.py, which gives each mixer and each MLP "
      "a layer of its own");
}

}  // namespace reloom

#include "layouts/megatron/hybrid.h"

#include <algorithm>
#include <array>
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
// These have an entry for each of Megatron's layers, which counts only in a mixer's.
constexpr std::array kMixerLists = {"linear_attention_freq", "window_attn_skip_freq"};

bool is_mlp_symbol(char symbol) { return symbol == '-' || symbol == 'E'; }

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

bool has_symbol(const Family& family, char symbol) {
  return std::ranges::any_of(family.modules, [&](const Module* module) {
    return module->symbols.find(symbol) != std::string_view::npos;
  });
}

std::vector<std::string> symbols_by_layer(std::string_view pattern, const Family& family) {
  const auto refuse = [&](std::string_view why) {
    refuse_field(kPatternField, pattern, fmt::format("{} {}", family.model_type, why));
  };
  const bool doubled = family.megatron.hybrid == Hybrid::kDoubled;
  std::vector<std::string> layers;
  for (const char symbol : main_symbols(pattern)) {
    if (!has_symbol(family, symbol)) refuse(printable(fmt::format("has no layer '{}'", symbol)));
    if (!doubled || !is_mlp_symbol(symbol) || layers.empty()) layers.emplace_back();
    layers.back() += symbol;
  }
  const auto is_pair = [](const std::string& layer) {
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
  return std::ranges::all_of(main_symbols(stated_pattern(fields).value_or("")),
                             [&](char symbol) { return has_symbol(family, symbol); });
}

Json fields_by_own_layers(const Json& fields, const Family* family) {
  const std::optional<std::string> pattern = stated_pattern(fields);
  if (!pattern || family == nullptr || family->megatron.hybrid == Hybrid::kNo) return fields;
  const std::vector<std::string> layers = symbols_by_layer(*pattern, *family);
  const size_t step = layers.front().size();
  Json own = fields;
  // The pattern overrides the last two.
  for (const char* field : {kPatternField, kOlderPatternField, "is_hybrid_model", "moe_layer_freq",
                            "linear_attention_freq"}) {
    own.erase(field);
  }
  own["num_layers"] = layers.size();
  own[kSymbolsField] = layers;
  for (const std::string& layer : layers) {
    own["moe_layer_freq"].push_back(layer.back() == 'E' ? 1 : 0);
    own["linear_attention_freq"].push_back(layer.front() == 'G' ? 1 : 0);
  }
  if (const Json* windows = find_value(fields, "window_attn_skip_freq")) {
    const auto slides = [](int64_t layer, int64_t period) { return (layer + 1) % period != 0; };
    const PerLayer all = read_pattern(*windows, "window_attn_skip_freq",
                                      std::ssize(layers) * static_cast<int64_t>(step), slides);
    Json& list = own["window_attn_skip_freq"] = Json::array();
    for (size_t layer = 0; layer < all.size(); layer += step) list.push_back(all[layer]);
  }
  return own;
}

void read_layer_symbols(const Json& fields, Settings& stated) {
  const Json* layers = find_value(fields, kSymbolsField);
  if (layers == nullptr) return;
  PerLayer mixers = stated[kLayerTypes];
  PerLayer mlps;
  mixers.resize(layers->size());
  for (const Json& layer : *layers) {
    const auto symbols = json_as<std::string>(layer, kSymbolsField);
    int64_t& mixer = mixers[mlps.size()];
    if (symbols.starts_with('G')) mixer = kLinearAttention;
    if (symbols.starts_with('M')) mixer = kMamba;
    if (symbols == "-" || symbols == "E") mixer = kNoMixer;
    mlps.push_back(symbols.ends_with('-') ? kDenseMlp : kNoMlp);
    if (symbols.ends_with('E')) mlps.back() = kExpertMlp;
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
  fields.erase("moe_layer_freq");
  if (s.family->megatron.hybrid == Hybrid::kDoubled) {
    for (const char* field : kMixerLists) {
      const Json* list = find_value(fields, field);
      if (list == nullptr) continue;
      if (!list->is_array()) fail("internal error: {} must be a list in a hybrid model", field);
      Json doubled = Json::array();
      for (const Json& entry : *list) doubled.insert(doubled.end(), {entry, 0});
      fields[field] = std::move(doubled);
    }
    for (const char symbol : has_moe_layers(s) ? pattern : "") {
      fields["moe_layer_freq"].push_back(symbol == 'E' ? 1 : 0);
    }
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

#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "containers/container.h"
#include "models/module.h"
#include "models/parameter.h"

namespace reloom {

// Some keys of config.json, in both directions. Either function may be empty.
struct ConfigRow {
  std::function<void(const Json& config, Settings& settings)> read{};
  std::function<void(const Settings& settings, Json& config)> write{};
};

// Who holds a layer's router and experts under Hugging Face's names, and how.
enum class ExpertForm : std::uint8_t {
  kSaved,      // The releases, unquantized.
  kInMemory,   // transformers' modules, where that is another way.
  kPacked,     // The releases, in the codec that the rows name.
  kApart,      // A tensor for each expert, where the releases fuse them.
  kAutomodel,  // NeMo Automodel's modules.
};

struct ExpertRows {
  ExpertForm form;
  Places places;
  std::optional<std::array<Stem, kTowers>> stems{};  // If it renames more than experts.
};

// A config of `reloom sample`: the second object's keys over the first's.
struct Preset {
  std::string_view name;
  std::string_view base;
  std::string_view changes;
};

// How a family departs from its modules in Megatron.
struct FamilyInMegatron {
  // Whether Megatron-Bridge builds it as a hybrid model, with a layer for each module. Other
  // trainers may build a kDoubled one as a GPT model, so it has both kinds of keys.
  enum class Hybrid : std::uint8_t { kNo, kDoubled, kOneModuleALayer };

  // Why it has no Megatron layout, or none that slime loads. Empty if it has.
  std::string_view lacking{};
  std::string_view lacking_slime{};
  Hybrid hybrid = Hybrid::kNo;
  std::string_view root{};  // Before the language model's keys, such as "language_model.".
  Places places{};          // These come before the modules' own.
  bool one_spec = false;    // Only its own layer spec builds it, so a norm has just its first key.
  // A module whose keys end in "_sliding" or "_global", each stacked among the layers of its type.
  std::string_view by_layer_type{};
  std::array<Stem, kTowers> stems = {{
      {.layers = "decoder.layers.", .stacking = Stem::Stacking::kAsAsked},
      // Newer cores renamed the inner module, and kept its key.
      {.layers = "mtp.layers.", .inner = "transformer_layer. mtp_model_layer."},
      {.layers = "decoder.layers.", .root = "vision_model.", .stacking = Stem::Stacking::kAlways},
      {},
  }};
  // How the names of Megatron-Bridge's classes and specs for it start, a word each.
  std::string_view code{};
  // Further fields of Bridge's provider, as JSON, and those of them that a config's key replaces.
  std::string_view provider = "{}";
  std::vector<std::pair<std::string_view, std::string_view>> provider_keys{};
  // Last changes to the `model:` section of run_config.yaml, given the model's config.json.
  void (*finish_run_config)(const Json& config, Json& model) = nullptr;
  std::string_view note{};  // For whoever trains it.
};

// One model_type: the modules that it is made of, its config and its Hugging Face names.
struct Family {
  std::string_view model_type;
  std::string_view class_name;
  // Within a layer, and among those outside the layers, parameters follow this order.
  std::vector<const Module*> modules;

  std::string_view config_root{};    // The object that holds the keys, such as "text_config".
  std::string_view defaults = "{}";  // transformers', as JSON.
  std::vector<ConfigRow> config{};
  // For what lies outside `config_root`, such as a tower's settings. They are read after those.
  std::vector<ConfigRow> outer_config{};
  // What a config has that no module describes, so that the model is carried. Empty if nothing.
  std::string (*beyond)(const Json& config) = nullptr;
  // Whether the tensors are quantized in its makers' own way, and not as `quantization_config` says
  // to any other reader. The model is then carried.
  bool (*has_other_planes)(const Container& container, const Json& quantization) = nullptr;

  Places hf{};                        // The first row that has a parameter places it.
  std::vector<ExpertRows> experts{};  // kSaved first. They come before `hf`.
  std::array<Stem, kTowers> stems = {
      {{.layers = "model.layers."}, {.layers = "model.layers.", .numbered_on = true}, {}, {}}};
  // The keys that count its layers of multi-token prediction. The first is written.
  std::string_view mtp_keys = "num_nextn_predict_layers num_mtp_layers";
  bool peft_defaults = false;  // PEFT adapts its q and v if it is told nothing.
  FamilyInMegatron megatron{};
  std::vector<Preset> presets{};

  [[nodiscard]] bool has(const Module& module) const;
  [[nodiscard]] const ExpertRows* find(ExpertForm form) const;
};

std::span<const Family> families();
// Those that Megatron's settings alone can tell apart, in the order that they are tried.
std::span<const Family> guessable_families();
// Null for a type that is carried.
const Family* find_family(std::string_view model_type);

// The modules whose settings are read from a trainer and compared: the guessable families', so
// that any other model shows as a difference, and this family's, if there is one.
std::vector<const Module*> modules_to_compare(const Family* family);

}  // namespace reloom

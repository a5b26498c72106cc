#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "models/place.h"

namespace reloom {

class ModelBuilder;
struct Launch;

using Condition = bool (*)(const Settings& settings);
inline bool always(const Settings& /*settings*/) { return true; }
inline bool never(const Settings& /*settings*/) { return false; }

struct SettingRow {
  enum Trait : std::uint8_t {
    kKept = 1,         // Configs and Megatron state it even where it does not bear on the logits.
    kOptional = 2,     // A trainer need not state it.
    kOffIfAbsent = 4,  // A Megatron that lacks the field ran without the feature.
    kOnlyIfOn = 8,     // The field is left out at the setting's off value.
    kNegated = 16,     // The flag is given if the field is false.
    kSizeFlag = 32,    // The flag is printed before the others,
    kLateFlag = 64,    // or after them.
  };

  // Null for a field that the module's own code fills in, or a flag with no field.
  const AnySetting* setting = nullptr;
  // Of TransformerConfig and GPTModel together, as Megatron-Bridge's provider names them. It holds
  // the setting's value as it is.
  std::string_view field{};
  std::string_view flag{};  // Megatron-LM's, for that field.
  unsigned traits = 0;
  Condition when = nullptr;  // Whether it bears on the logits. Null: whenever its module does.
  // The value that is compared, where several compute the same.
  SettingValue (*effect)(const Settings& settings) = nullptr;

  [[nodiscard]] bool is(Trait trait) const { return (traits & trait) != 0; }
};

// A Megatron module that keeps an `_extra_state`, in a layer that has this parameter.
struct ExtraState {
  std::string_view name;
  std::string_view parameter;
};

// What a module's letter, in the pattern of a hybrid model, says of its layer.
struct SymbolMeaning {
  const Pattern* kinds = nullptr;  // The layer has `kind` in this setting. Null: it says no more.
  std::int64_t kind = 0;
  std::string_view field{};  // Megatron's list of the layers that have the module, if it has one.
};

// A part of a model that families share. It owns its parameters, its settings and its Megatron
// rows. The functions may be null.
struct Module {
  std::string_view name;
  Condition when = always;  // Whether a model has it at all.
  // Null for one that stands outside the layers, or holds them.
  bool (*in_layer)(const Settings& settings, int layer) = nullptr;
  bool extends = false;  // It adds to the module before it, and shares its layer in any stack.
  bool aside = false;    // Its layers are a list of their own, beside its tower's.
  bool wraps = false;    // It stands around the other modules of its layer.
  bool feeds = false;    // It is part of a tower that feeds the language model images or sound.
  void (*build)(const Settings& settings, ModelBuilder& model) = nullptr;
  // Throws if a config's settings make no model.
  void (*check)(const Settings& settings) = nullptr;

  std::vector<SettingRow> settings{};
  // Further switches of Megatron's that `read_fields` honours, and that would otherwise be refused.
  std::string_view claims{};
  // Puts the fields that a family's provider spells its own way as the rows have them.
  void (*respell)(Json& fields) = nullptr;
  // Both directions of the Megatron fields that are not simply a setting's value. Each runs after
  // the rows have been applied. `read_fields` refuses what the module cannot express.
  void (*read_fields)(const Json& fields, Settings& stated) = nullptr;
  void (*write_fields)(const Settings& settings, Launch& launch) = nullptr;
  // Fills in what a config needs and a trainer has no word for.
  void (*complete)(Settings& settings) = nullptr;

  Places megatron{};
  std::vector<ExtraState> extra_state{};
  // In a model with this module, the local spec saves the first of each pair under the second.
  std::vector<std::pair<std::string_view, std::string_view>> local_keys{};
  // The letters for its layer in the pattern of a hybrid model, and which of them if not the first.
  std::string_view symbols{};
  char (*symbol)(const Settings& settings, int layer) = nullptr;
  SymbolMeaning meaning{};
};

}  // namespace reloom

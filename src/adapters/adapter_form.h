#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "adapters/lone_adapter.h"

// How each loader wants an adapter: see docs/adapters.md.
namespace reloom {

// A tensor of the model, as a loader names it.
struct Slot {
  enum class Kind : std::uint8_t {
    kPlain,  // It takes no factors.
    kModule,
    kEmbedding,
    kParameter,  // One of target_parameters.
  };

  StoredTensor place;
  Kind kind = Kind::kPlain;
  bool a_along_rows = false;  // As for an embedding. Otherwise lora_A runs along the columns.
  bool tied = false;          // The loader's model holds it and one other as a single tensor.
  // If any slot of a bundle has factors, the loader needs some for each.
  std::string bundle{};
  std::string listed_as{};  // The module, if target_modules must give it another name.
};

struct AdapterForm {
  enum class Loader : std::uint8_t { kPeft, kVllm, kSglang };

  Loader loader = Loader::kPeft;
  std::string_view loader_name;
  std::vector<Slot> slots{};  // In the model's order.
  // The model's other tensors, which the config must not name by accident.
  std::vector<std::string> other_names{};
  bool needs_full_names = false;  // Since those are not all known.
  // Why factors for a parameter can have no slot.
  std::function<std::string(const Parameter&)> refusal{};
  // What the user must know once a parameter has factors, or nothing.
  std::function<std::string(const Parameter&)> advice{};
};

// Whether `layout` is one that adapters are written in.
bool is_adapter_layout(std::string_view layout);

// For "peft", "vllm" or "sglang".
AdapterForm adapter_form(const LoneAdapter& adapter, std::string_view layout);

// The parts of that, each in a file of its own.
AdapterForm peft_form(const LoneAdapter& adapter);
AdapterForm carried_peft_form(const LoneAdapter& adapter);
AdapterForm engine_form(const LoneAdapter& adapter, AdapterForm::Loader engine);

// A family's tensors without multi-token prediction. A tied head is there too, with the
// embedding's pieces.
std::vector<Slot> family_slots(const LoneAdapter& adapter, bool as_saved);

}  // namespace reloom

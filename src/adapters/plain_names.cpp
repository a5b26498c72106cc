#include "adapters/plain_names.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/text.h"
#include "models/tensor_names.h"

namespace reloom {
namespace {

using Parts = std::vector<std::string>;

constexpr auto kInnerWrappers = std::to_array<std::string_view>(
    {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "token_adapter"});
// In a state dict, the adapter's name follows each of these.
constexpr auto kAdaptersParts = std::to_array<std::string_view>(
    {"lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector",
     "trainable_tokens_delta", "trainable_tokens_original"});

struct PlainName {
  // PEFT saves both copies of a module of modules_to_save beside its trained values, if it is an
  // embedding or for its biases. In order of trust.
  enum class Copy : std::uint8_t { kTrained, kSpare, kRetired };

  Parts parts;
  bool was_wrapped = false;
  Copy copy = Copy::kTrained;
  const Container::value_type* entry = nullptr;
};

PlainName without_wrappers(const Container::value_type& entry) {
  PlainName name{name_parts(entry.first), false, PlainName::Copy::kTrained, &entry};
  Parts& parts = name.parts;
  std::erase_if(
      parts, [](const std::string& part) { return std::ranges::count(kInnerWrappers, part) != 0; });
  size_t first = 0;
  while (first + 2 < parts.size()) {
    if (parts[first] == "base_model" && parts[first + 1] == "model") {
      name.was_wrapped = true;
      first += 2;
    } else if (parts[first] == "module" || parts[first] == "pretrained_model") {
      ++first;
    } else {
      break;
    }
  }
  parts.erase(parts.begin(), parts.begin() + static_cast<std::ptrdiff_t>(first));
  return name;
}

void take_adapters_name(Parts& parts, std::set<std::string>& adapters) {
  const auto own = std::ranges::find_first_of(parts, kAdaptersParts);
  if (own == parts.end()) return;
  const bool is_module = *own == "lora_A" || *own == "lora_B";
  if (!is_module && own + 1 != parts.end() && parts.back() == "weight") parts.pop_back();
  if (parts.end() - own != (is_module ? 3 : 2)) return;
  adapters.insert(*(own + 1));
  parts.erase(own + 1);
}

void unwrap_saved_module(PlainName& name, const std::set<std::string>& adapters) {
  Parts& parts = name.parts;
  if (parts.empty()) return;
  if (const auto at = std::ranges::find(parts, "original_module"); at != parts.end()) {
    name.copy = PlainName::Copy::kRetired;
    parts.erase(at);
  } else if (const auto saved = std::ranges::find(parts, "modules_to_save");
             parts.end() - saved > 1) {
    const bool is_named = saved[1] == "default" || adapters.contains(saved[1]);
    if (!is_named) name.copy = PlainName::Copy::kSpare;
    parts.erase(saved, saved + (is_named ? 2 : 1));
  }
}

// The tuner inside a PeftModel holds the model as `model`.
void leave_tuner(std::vector<PlainName>& names) {
  const auto is_inside = [](const PlainName& name) {
    return !name.was_wrapped && name.parts.size() > 2 && name.parts[0] == "model";
  };
  const auto shows_it = [](const PlainName& name) { return name.parts[1] == "model"; };
  if (!std::ranges::all_of(names, is_inside) || std::ranges::none_of(names, shows_it)) return;
  for (PlainName& name : names) name.parts.erase(name.parts.begin());
}

// The state that PEFT keeps to undo a merge, and Tinker's placeholders for experts with no gate.
bool is_idle(const PlainName& name) {
  return std::ranges::count(name.parts, "trainable_tokens_original") != 0 ||
         (volume(name.entry->second.shape) == 0 &&
          name.entry->first.find(".experts.w3.") != std::string::npos);
}

}  // namespace

bool is_adapters_own(std::string_view name) {
  const Parts parts = name_parts(name);
  return std::ranges::find_first_of(parts, kAdaptersParts) != parts.end();
}

Container with_plain_names(const Container& tensors) {
  std::vector<PlainName> names;
  names.reserve(tensors.size());
  std::set<std::string> adapters;
  for (const Container::value_type& entry : tensors) {
    take_adapters_name(names.emplace_back(without_wrappers(entry)).parts, adapters);
  }
  if (adapters.size() > 1) {
    fail(
        "it holds the tensors of several adapters, '{}', and one config; save the one that you "
        "want alone",
        join(std::vector(adapters.begin(), adapters.end()), "', '"));
  }
  std::erase_if(names, is_idle);
  leave_tuner(names);
  for (PlainName& name : names) unwrap_saved_module(name, adapters);
  std::ranges::stable_sort(names, {}, &PlainName::copy);

  Container plain;
  std::map<std::string, const PlainName*> taken;
  for (PlainName& name : names) {
    Parts key = name.parts;
    // Only the depth of these tells the factors of one module's parameters apart.
    if (!is_adapters_own(name.entry->first)) std::erase(key, "base_layer");
    const auto [earlier, is_new] = taken.emplace(join(key, "."), &name);
    if (!is_new && earlier->second->copy == name.copy) {
      fail("it holds {} twice, as {} and as {}", earlier->first, earlier->second->entry->first,
           name.entry->first);
    }
    if (!is_new) continue;
    // It holds the base's values, as does a module under a LoRA layer.
    if (name.copy == PlainName::Copy::kRetired && !name.parts.empty()) {
      name.parts.insert(name.parts.end() - 1, "base_layer");
    }
    plain.emplace(fmt::format("{}{}", kModelWrapper, join(name.parts, ".")), name.entry->second);
  }
  return plain;
}

}  // namespace reloom

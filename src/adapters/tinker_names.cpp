#include "adapters/tinker_names.h"

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <utility>

#include "adapters/plain_names.h"
#include "base/error.h"

namespace reloom {

void rename_tinkers_modules(Container& tensors, AdapterSettings& settings) {
  constexpr auto kOwnModules = std::to_array<std::string_view>(
      {".unembed_tokens.lora_", ".experts.w2.lora_", ".in_proj_q.lora_", ".mixer.x_proj.lora_"});
  for (const auto& entry : tensors) {
    settings.overstates_targets |= std::ranges::any_of(kOwnModules, [&](std::string_view module) {
      return entry.first.find(module) != std::string::npos;
    });
  }
  if (!settings.overstates_targets) return;
  for (const std::string_view head : {"model.unembed_tokens", "model.lm_head"}) {
    for (const std::string_view factor : {"lora_A.weight", "lora_B.weight"}) {
      auto node = tensors.extract(fmt::format("{}{}.{}", kModelWrapper, head, factor));
      if (!node) continue;
      node.key() = fmt::format("{}lm_head.{}", kModelWrapper, factor);
      if (!tensors.insert(std::move(node)).inserted) fail("it holds the head's {} twice", factor);
    }
  }
}

}  // namespace reloom

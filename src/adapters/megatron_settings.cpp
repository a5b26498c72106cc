#include "adapters/megatron_settings.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace reloom {

void BridgeSettings::fail_unstated(std::string_view section, std::string_view field,
                                   std::string_view reason) const {
  fail(
      "{}, and the checkpoint does not record it. State that of training in {}, as `{}: {{{}: "
      "...}}`",
      reason, file, section, field);
}

void BridgeSettings::read_peft(const Json& peft) {
  constexpr std::array kKnown = {
      "megatron.bridge.peft.lora.LoRA", "megatron.bridge.peft.lora.VLMLoRA",
      "megatron.bridge.peft.canonical_lora.CanonicalLoRA", "megatron.bridge.peft.dora.DoRA"};
  const auto kind = optional_value<std::string>(peft, "_target_");
  if (kind && std::ranges::find(kKnown, *kind) == kKnown.end()) {
    fail(
        "the adapter is a {}, whose maths Reloom does not know. It reads Megatron-Bridge's LoRA, "
        "VLMLoRA, CanonicalLoRA and DoRA",
        *kind);
  }
  rank = optional_value<int64_t>(peft, "dim");
  alpha = optional_value<double>(peft, "alpha").value_or(alpha);
}

}  // namespace reloom

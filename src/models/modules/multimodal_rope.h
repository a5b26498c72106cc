#pragma once

#include <string>
#include <string_view>

#include "models/modules/rope.h"

// Multimodal RoPE: each frequency turns with a token's time, row or column. In text the three are
// equal, which leaves plain RoPE.
namespace reloom {

// How many frequencies each of the three has, as a JSON list.
inline constexpr Text kRopeSections("mrope_section");
// The three take turns. transformers and Megatron-Bridge know no other way; engines read the key.
inline constexpr Switch kSectionsAlternate("mrope_interleaved", 1);

// kRopeSections for that value of `key`, which must be three counts.
std::string read_rope_sections(const Json& value, std::string_view key);

namespace modules {
const Module& multimodal_rope();
}  // namespace modules

}  // namespace reloom

#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "base/json_fwd.h"

namespace reloom {

using TakeMember = std::function<void(const std::string& key, const Json& value)>;

// These two read strict JSON in UTF-8, as the safetensors and tokenizers libraries do.

// Hands over an object's members one at a time, which is several times as fast for a large one.
// Their keys may repeat. False if the text is no object.
bool for_each_json_member(std::string_view text, const TakeMember& take);

// The value that the text starts with, whatever follows it.
Json parse_leading_json(std::string_view text);

}  // namespace reloom

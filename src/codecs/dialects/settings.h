#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include "base/json_fwd.h"

// What the dialects share in reading a `quantization_config`.
namespace reloom {

using Words = std::initializer_list<std::string_view>;

bool is_one_of(std::string_view word, Words words);

// A setting's text in lower case. One that is no text is an error.
std::string word_of(const Json& settings, std::string_view key, std::string_view usual = "");

// Neither null, empty nor false.
bool is_set(const Json& value);

// Whether activations are rotated before they meet the weights, which alone are then not the
// model's. AutoRound adds such settings to whichever dialect it writes.
bool rotates(const Json& settings);

}  // namespace reloom

#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "models/settings.h"

namespace reloom {

// Hugging Face's config.json, in the spellings of transformers 4 and 5.

// Absent settings take transformers' defaults, except sizes, which must be stated. A model_type
// with no family is an error.
Settings read_config(const Json& config);
Settings read_config(const Json& config, const Family& family);

// `base` with every setting written over it, spelled so that transformers 4 and 5 both read it
// right. Other keys, such as token ids, stay.
Json write_config(const Settings& settings, const Json& base);

// Throws if the config has maths that no module knows, which `who` would have to compute.
void require_known_maths(const Settings& settings, std::string_view who);

// A required whole number, from 1 up to a limit that keeps products of sizes from overflowing.
std::int64_t read_size(const Json& config, std::string_view key);
// The same, from 0.
std::int64_t read_count(const Json& config, std::string_view key);
double read_positive(const Json& config, std::string_view key);

}  // namespace reloom

#pragma once

#include <cstdint>
#include <optional>

#include "base/json_fwd.h"
#include "models/settings.h"

// Where a trainer's settings and a config meet: Settings that hold only what their source states.
namespace reloom {

// From the fields of TransformerConfig and GPTModel together. It refuses, by name, one that turns
// on what no module claims. `family` is null until it is known.
Settings stated_by_fields(const Json& trainers, const Family* family);

// From a config with no model_type. `layers` is the trainer's count, if it has one.
Settings stated_by_partial_config(const Json& config, std::optional<std::int64_t> layers);

}  // namespace reloom

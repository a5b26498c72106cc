#pragma once

#include <string_view>

#include "containers/container.h"

namespace reloom {

// PEFT's wrapper around the model.
constexpr std::string_view kModelWrapper = "base_model.model.";

// Whether a name, plain or not, is that of a tensor that PEFT adds to a model.
bool is_adapters_own(std::string_view name);

// An adapter's tensors under the names that PEFT saves, from those of a state dict: with the
// adapter's name, under torch's wrappers, or with the spare copies of saved modules.
Container with_plain_names(const Container& tensors);

}  // namespace reloom

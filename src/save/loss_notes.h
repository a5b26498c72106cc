#pragma once

#include <span>
#include <string>
#include <vector>

#include "reloom/reloom.h"

namespace reloom {

// One line for each kind of parameter.
std::vector<std::string> quantization_notes(std::span<const QuantizationError> errors);

}  // namespace reloom

#pragma once

#include "models/modules/moe.h"

// The shared expert's output is multiplied by the sigmoid of one further row times the input.
namespace reloom {

inline constexpr Switch kSharedGate("shared expert's gate");

namespace modules {
const Module& shared_gate();
}  // namespace modules

}  // namespace reloom

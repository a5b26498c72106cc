#pragma once

#include "models/modules/attention.h"

// What each head gathers is multiplied by the sigmoid of a further projection of the input.
namespace reloom {

inline constexpr Switch kOutputGate("attention output gate");

namespace modules {
const Module& attention_gate();
}  // namespace modules

}  // namespace reloom

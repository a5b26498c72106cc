#pragma once

#include "models/modules/rope.h"

namespace reloom::modules {

// In place of RoPE, for a family whose attention knows no positions. Its kRotaryShare is 0.
const Module& no_positions();

}  // namespace reloom::modules

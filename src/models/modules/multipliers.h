#pragma once

#include "models/modules/attention.h"

namespace reloom::modules {

// For a family whose config scales the embedding, attention's scores, each step's output and the
// logits. Megatron has no factor for the third.
const Module& multipliers();

}  // namespace reloom::modules

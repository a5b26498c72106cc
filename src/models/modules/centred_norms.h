#pragma once

#include "models/modules/decoder.h"

namespace reloom::modules {

// For a family with kCentredNorms.
const Module& centred_norms();

}  // namespace reloom::modules

#pragma once

#include "models/modules/decoder.h"

// A norm on the output of attention and on that of the MLP, before each joins the stream.
namespace reloom::modules {

const Module& sandwich_norms();

}  // namespace reloom::modules

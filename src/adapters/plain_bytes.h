#pragma once

#include "containers/container.h"

namespace reloom {

// The same tensors, each as one run of bytes in row-major order, however they are cut up, strided
// or framed. Factors are read by no Source, so their CRCs are checked here.
Container with_plain_bytes(Container tensors);

}  // namespace reloom

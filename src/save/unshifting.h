#pragma once

#include <vector>

#include "plan/output_tensor.h"

namespace reloom {

// A norm that is stored with a shift is read in f32. Where the rest of its module is bf16
// and no bit is lost, this makes it bf16 again. It reads those norms.
void narrow_unshifted(const Source& source, std::vector<OutputTensor>& tensors);

}  // namespace reloom

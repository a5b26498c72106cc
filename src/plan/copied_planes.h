#pragma once

#include <vector>

#include "plan/output_tensor.h"

namespace reloom {

// The planes of a tensor with a codec, as copies of the source's cells. That takes a source tensor
// with the same pieces and codec, or else whole blocks of that codec for every piece. Otherwise
// the result is empty.
std::vector<OutputTensor> copied_planes(const Source& source, const StoredTensor& stored);

}  // namespace reloom

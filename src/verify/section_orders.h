#pragma once

#include "verify/misreading.h"

namespace reloom {

// The ways to misread a projection of many parts, such as q with its gate, or DeltaNet's and
// Mamba's sections: in any order that some family or some number of ranks has them in, or with two
// parts exchanged.
std::vector<Misreading> section_misreadings(const Model& model, const std::vector<size_t>& parts,
                                            std::string_view cause);

}  // namespace reloom

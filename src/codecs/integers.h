#pragma once

#include <vector>

#include "codecs/codec.h"

namespace reloom {

// Signed codes, each less the zero point of its block and times its scale. The planes are the codes
// and the scales; then, of those that the form has, the zero points, the matrix's shape, and each
// column's group.
struct IntegerForm {
  static constexpr Block kChannel = {1, Block::kAll};

  int bits = 4;            // Or 8.
  Block block = {1, 128};  // A group within a row, kChannel or kWholeMatrix.
  bool asymmetric = false;
  // Into int32 from the lowest bits up, less the lowest code: codes along a row, and zero points
  // down a column. The shape is then stored too. Otherwise each is an int8.
  bool packed = true;
  bool reordered = false;  // A group's columns are any that a plane names, as GPTQ leaves them.
  std::vector<DType> scales = {DType::kBF16, DType::kF16, DType::kF32};  // The first is written.
  bool search = true;
  bool compensated = false;  // As the trait.
};

// `naming` has a suffix for each plane that the form has.
CodecPtr integer_codec(const IntegerForm& form, Naming naming);

// Null for another codec.
const IntegerForm* integer_form(const Codec& codec);

}  // namespace reloom

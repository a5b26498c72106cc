#pragma once

#include <vector>

#include "codecs/codec.h"

namespace reloom {

// E4M3 codes, each times the scale of its block. Its planes are the codes and the scales.
struct Fp8Form {
  Block block = {128, 128};
  bool power_of_two = false;
  std::vector<DType> scales = {DType::kF32, DType::kBF16, DType::kF16};  // The first is written.
};

CodecPtr fp8_codec(const Fp8Form& form, Naming naming);

// Null for another codec.
const Fp8Form* fp8_form(const Codec& codec);

}  // namespace reloom

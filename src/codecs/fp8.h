#pragma once

#include <vector>

#include "codecs/codec.h"

namespace reloom {

// E4M3 codes, each times the scale of its block. Its planes are the codes and the scales.
struct Fp8Form {
  static constexpr Block kChannel = {1, Block::kAll};
  static constexpr Block kMicroBlock = {1, 32};

  // It names the codec: kWholeMatrix is fp8-tensor, kChannel is fp8-channel, kMicroBlock with
  // powers of two is mxfp8, and any other is fp8-block.
  Block block = {128, 128};
  bool power_of_two = false;
  // The first is written. F8_E8M0 and U8 hold exponents, with 127 added.
  std::vector<DType> scales = {DType::kF32, DType::kBF16, DType::kF16};
  // For the scale of least error, in blocks of one row. Otherwise it follows from the peak.
  bool search = false;
  // How many of a matrix's two axes its scales are written with: 1 makes [1] of [1, 1], and 0 a
  // scalar. Only a last axis that the block takes whole can go. Each of these shapes is read.
  // 4 is for ModelOpt, which follows each axis with one of size 1, and has a scalar for one block.
  int scale_axes = 2;
};

CodecPtr fp8_codec(const Fp8Form& form, Naming naming);

// Null for another codec.
const Fp8Form* fp8_form(const Codec& codec);

}  // namespace reloom

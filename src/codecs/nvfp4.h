#pragma once

#include "codecs/codec.h"

namespace reloom {

// E2M1 codes, each times a factor that 16 of them share: an E4M3 scale, over or times the matrix's
// global scale. Its planes are the codes (u8, two to a byte), the scales and the global scale
// (f32).
struct Nvfp4Form {
  // As in compressed-tensors, where a matrix's global scale has the shape [1]. ModelOpt's
  // multiplies, and has no axes.
  bool divides = true;
  bool search = true;
};

CodecPtr nvfp4_codec(const Nvfp4Form& form, Naming naming);

// Null for another codec.
const Nvfp4Form* nvfp4_form(const Codec& codec);

}  // namespace reloom

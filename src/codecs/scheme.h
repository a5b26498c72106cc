#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "codecs/plane.h"

namespace reloom {

// What `--quant` asks for: an encoding's name and its options, as in "int4:group=32,asymmetric".
struct Scheme {
  std::string name;
  std::string dialect{};         // Empty: the first that has the encoding.
  std::optional<Block> block{};  // The values under one scale.
  bool asymmetric = false;
  bool e8m0 = false;           // Scales are powers of two.
  bool search = true;          // For the scale of least error. Otherwise it follows from the peak.
  DType dtype = DType::kBF16;  // Of the model's other tensors. Some dialects keep scales in it.
  bool pow2 = false;           // They are, but are stored as f32.
  bool activations = false;    // An engine quantizes them too, as they come.
};

// Any word that is no option is taken for a dialect.
Scheme parse_scheme(std::string_view text);

}  // namespace reloom

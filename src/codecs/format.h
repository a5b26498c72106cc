#pragma once

#include <memory>
#include <string_view>

#include "tensor/dtype.h"

namespace reloom {

class Codec;
using CodecPtr = std::shared_ptr<const Codec>;

// How values are stored: in a dtype, or by a codec.
struct Format {
  // With a codec, what they are decoded to unless another dtype is asked for.
  DType dtype = DType::kBF16;
  CodecPtr codec{};

  [[nodiscard]] std::string_view name() const;
  // Codecs are equal if they decode alike.
  bool operator==(const Format& other) const;
};

// What a mix of the two is written as.
Format common_format(const Format& a, const Format& b);

}  // namespace reloom

#pragma once

#include "source/checked_reader.h"

namespace reloom {

// A quantized tensor as f32, decoded as it is read. A Gatherer decodes rectangles without it.
class DecodedBlob final : public DerivedBlob {
 public:
  // The tensor must outlive it.
  explicit DecodedBlob(const CodedTensor& coded);

  void read_through(CheckedReader* reader, int64_t offset, std::span<std::byte> out) const override;

 private:
  const CodedTensor& coded_;
};

}  // namespace reloom

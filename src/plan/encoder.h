#pragma once

#include "base/runner.h"
#include "plan/losses.h"
#include "plan/output_tensor.h"
#include "source/gatherer.h"

namespace reloom {

// Quantizes a source's values, a tile at a time. One for each thread.
class Encoder {
 public:
  // The most that it holds.
  static constexpr int64_t kScratch = 8 * kMiB + 2 * Gatherer::kScratch;

  // `base` holds the same parameters before training, or is null.
  Encoder(CheckedReader& reader, CheckedReader* base);

  // Fills both planes of a band, row-major. `tensor` is the codes. `losses` may be null.
  void encode(const OutputTensor& tensor, const Box& band, std::byte* codes, std::byte* scales,
              Losses* losses);

 private:
  struct Tile;

  void encode_tile(const Tile& tile, Losses* losses);
  SourceLines load(const Tile& tile, std::span<const Piece> pieces);
  Survival measure_survival(const Tile& tile, Range lines, int64_t step, const float* tuned,
                            const float* base);

  const Source& source_;
  bool has_base_;
  Worker worker_;
  Worker base_;
  std::vector<float> decoded_;
};

// For experts that are in memory as [expert, in, out], in bf16 or f32.
void encode_mxfp4_experts(std::span<const std::byte> values, DType dtype, const Dims& shape,
                          std::span<std::byte> codes, std::span<std::byte> scales, Runner& runner);

}  // namespace reloom

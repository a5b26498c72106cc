#pragma once

#include <map>
#include <mutex>

#include "base/runner.h"
#include "kernels/quantize.h"
#include "plan/gatherer.h"
#include "plan/output_tensor.h"
#include "reloom/reloom.h"

namespace reloom {

// What one operation's quantizing has cost, by kind of parameter. Any thread may add to it.
class Losses {
 public:
  // `base` holds the same parameters before training, or is null.
  explicit Losses(CheckedReader* base = nullptr) : base_(base) {}

  [[nodiscard]] CheckedReader* base() const { return base_; }
  void add(const Role& role, const Loss& loss, const Survival& survival);
  [[nodiscard]] std::vector<QuantizationError> report() const;

 private:
  CheckedReader* base_;
  std::mutex mutex_;
  std::map<Kind, std::pair<Loss, Survival>> sums_;
};

// Quantizes a source's values, a tile at a time. One for each thread.
class Encoder {
 public:
  // The most that it holds.
  static constexpr int64_t kScratch = 8 * kMiB + 2 * Gatherer::kScratch;

  Encoder(CheckedReader& reader, Losses& losses);

  // Fills both planes of a band, row-major. `tensor` is the codes.
  void encode(const OutputTensor& tensor, const Box& band, std::byte* codes, std::byte* scales);

 private:
  struct Tile;

  void encode_tile(const Tile& tile);
  Survival measure_survival(const Tile& tile, Range lines, int64_t step, const float* tuned,
                            const float* base);

  const Source& source_;
  Losses& losses_;
  Worker worker_;
  Worker base_;
  std::vector<float> decoded_;
};

// For experts that are in memory as [expert, in, out], in bf16 or f32.
void encode_mxfp4_experts(std::span<const std::byte> values, DType dtype, const Dims& shape,
                          std::span<std::byte> codes, std::span<std::byte> scales, Runner& runner);

}  // namespace reloom

#pragma once

#include <array>
#include <span>
#include <vector>

#include "plan/losses.h"
#include "plan/output_tensor.h"
#include "plan/peaks.h"
#include "source/gatherer.h"

namespace reloom {

// Quantizes a source's values, a tile at a time. One for each thread.
class Encoder {
 public:
  // The most that it holds.
  static constexpr int64_t kScratch = 8 * kMiB + 2 * Gatherer::kScratch;

  // `base` holds the same parameters before training, or is null.
  Encoder(CheckedReader& reader, CheckedReader* base, const Peaks& peaks);

  // Fills a band's cells in each plane, row-major. `tensor` is the first plane. A plane whose cells
  // the band does not start is left alone. `losses` may be null.
  void encode(const OutputTensor& tensor, const Box& band, std::span<std::byte* const> planes,
              Losses* losses);

 private:
  struct Tile;

  void encode_tile(const Tile& tile, Losses* losses);
  SourceLines load(const Tile& tile, std::span<const Piece> pieces);
  // By decoding a piece's part of the tile.
  void measure(const Tile& tile, const Piece& piece, const SourceLines& values,
               const std::byte* base, Losses::Sums& sums, bool loss);

  const Source& source_;
  const Peaks& peaks_;
  bool has_base_;
  Worker worker_;
  Worker base_;
  std::array<Buffer, Window::kMostPlanes> unwanted_;
  std::vector<float> decoded_;
  std::vector<float> exact_;
};

}  // namespace reloom

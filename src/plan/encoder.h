#pragma once

#include <array>
#include <span>
#include <vector>

#include "codecs/keeping.h"
#include "plan/losses.h"
#include "plan/output_tensor.h"
#include "plan/peaks.h"
#include "source/gatherer.h"

namespace reloom {

// The narrowest that holds all their values.
DType narrowest_dtype(const Source& source, std::span<const Piece> pieces);

// The release's cells for a plane of the tensor that starts with `first`. Throws unless they fit.
const SourceChunk& released_plane(const OutputTensor& first, const OutputTensor& plane);

// Quantizes a source's values, a tile at a time. One for each thread.
class Encoder {
 public:
  // The most that it holds for this first plane.
  static int64_t memory_for(const OutputTensor& tensor);

  // `base` holds the same parameters before training, or is null.
  Encoder(CheckedReader& reader, CheckedReader* base, Peaks& peaks);

  // Fills a band's cells in each plane, row-major. `tensor` is the first plane. A plane whose cells
  // the band does not start is left alone. `losses` may be null.
  void encode(const OutputTensor& tensor, const Box& band, std::span<std::byte* const> planes,
              Losses* losses);

 private:
  struct Tile;

  // Reads the release's cells of a band to where the band's will be, or else beside that.
  std::byte* read_released(const OutputTensor& first, const OutputTensor& plane, const Box& band,
                           std::byte* own);
  void encode_tile(const Tile& tile, Losses* losses);
  // These two fill portions_. They are false where that lacks the loss.
  bool encode_afresh(const Tile& tile, std::span<const Piece> pieces, const SourceLines& values,
                     bool with_loss);
  bool encode_like_release(const Tile& tile, std::span<const Piece> pieces,
                           const SourceLines& values);
  [[noreturn]] void fail_in(const Tile& tile, std::span<const Piece> pieces) const;
  SourceLines load(const Tile& tile, std::span<const Piece> pieces);
  // By decoding a portion of the tile.
  void measure(const Tile& tile, const SourceLines& values, const std::byte* base, Portion& portion,
               bool loss);

  const Source& source_;
  Peaks& peaks_;
  bool has_base_;
  Worker worker_;
  Worker base_;
  std::array<Buffer, Window::kMostPlanes> unwanted_;
  std::array<Buffer, Window::kMostPlanes> released_;
  Keeper keeper_;
  std::vector<Portion> portions_;  // One for each piece of a tile.
  std::vector<float> decoded_;
  std::vector<float> exact_;
};

}  // namespace reloom

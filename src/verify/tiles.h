#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "base/runner.h"
#include "kernels/reductions.h"
#include "source/gatherer.h"
#include "verify/compare.h"

// How parameters are scanned: in tiles that stay in the cache, arranged as they are stored.
namespace reloom {

// Values that are contiguous once their tile is loaded, all of one expert.
struct Stretch {
  Region region;
  ByParity<size_t> way{};  // Of the even and of the odd values.
};

// A region of one parameter, or of a gate and its up if a source interleaves them. These are its
// ways. Loaded, it runs [expert, way, row, column], or if transposed [expert, column, row, way].
struct Tile {
  size_t ways = 1;
  std::array<size_t, 2> pair{};                      // By way, among those given to the Tiling.
  std::array<std::array<size_t, 2>, 2> parameter{};  // By side, then way.
  Region region;
  DType dtype = DType::kBF16;  // bf16 or f32.
  bool transposed = false;
  bool packed = false;  // MXFP4 on both sides.
  // The side that alone is stored transposed, or whose planes are. Then the tile outgrows the
  // cache, so that this side is read in order.
  std::optional<size_t> turned{};

  [[nodiscard]] int64_t bytes() const;
  // Its parts that do fit the cache.
  [[nodiscard]] std::vector<Tile> bands() const;
  [[nodiscard]] std::vector<Stretch> stretches() const;
};

// One side of a tile, in a buffer.
class LoadedTile {
 public:
  LoadedTile(const Tile& tile, size_t side, Gatherer& gatherer, Buffer& buffer,
             size_t plane = kValues);

  [[nodiscard]] std::span<const std::byte> bytes() const { return bytes_; }
  // For a stretch of the tile or of one of its bands.
  [[nodiscard]] Values values(const Stretch& stretch) const;

 private:
  Region region_;
  DType dtype_;
  std::array<int64_t, 3> strides_{};
  int64_t way_stride_ = 0;
  std::span<const std::byte> bytes_;
};

using Sides = std::array<Values, 2>;
using Workers = std::array<Worker*, 2>;  // By side.

// Loads both sides of a tile, and visits each of its stretches.
void visit_sides(const Tile& tile, const Workers& workers,
                 const std::function<void(const Stretch&, const Sides&)>& visit);

// The tiles that cover some parameters, each derived from its number.
class Tiling {
 public:
  // Of two sources side by side. Each pair has one shape.
  Tiling(const Source& first, const Source& second, std::span<const ParameterPair> pairs,
         int64_t memory);
  // Of one expert's share of one pair.
  Tiling(const Source& first, const Source& second, const ParameterPair& pair, int64_t expert,
         int64_t memory);
  // Of every parameter that is neither missing nor opaque.
  Tiling(const Source& source, int64_t memory);

  [[nodiscard]] size_t size() const { return count_; }
  [[nodiscard]] Tile tile(size_t number) const;

  // The most that a loaded tile and a loaded band take.
  [[nodiscard]] int64_t tile_bytes() const { return tile_bytes_; }
  [[nodiscard]] int64_t band_bytes() const { return band_bytes_; }

  // Calls visit(tile, worker) for each tile, and reports progress.
  void for_each(Runner& runner, int workers,
                const std::function<void(const Tile&, size_t)>& visit) const;
  // For one source: loads each tile for visit, on any thread, and at last settles the CRCs.
  void scan(CheckedReader& reader, Runner& runner,
            const std::function<void(const Tile&, const LoadedTile&)>& visit) const;

 private:
  struct Series {
    Tile whole;
    int64_t experts = 1;  // In each tile.
    int64_t lines = 1;
    size_t first = 0;  // The number of its first tile.
  };

  void add(const Tile& whole, int64_t memory);

  std::vector<Series> series_;
  size_t count_ = 0;
  int64_t tile_bytes_ = 0;
  int64_t band_bytes_ = 0;
};

}  // namespace reloom

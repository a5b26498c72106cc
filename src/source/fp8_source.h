#pragma once

#include <map>
#include <vector>

#include "base/fork.h"
#include "containers/container.h"
#include "tensor/piece.h"

namespace reloom {

constexpr std::string_view kFp8ScalesSuffix = "_scale_inv";

// One for each block of the last two axes, the ragged ones too.
Dims fp8_scales_shape(Dims shape, Fp8Block block);

// A block FP8 tensor as f32: each code's value times its block's scale.
class Fp8Blob final : public Blob {
 public:
  // Both are whole, row-major and unframed.
  Fp8Blob(ContainerTensor codes, ContainerTensor scales, Fp8Block block);

  [[nodiscard]] const ContainerTensor& codes() const { return codes_; }
  [[nodiscard]] const ContainerTensor& scales() const { return scales_; }
  [[nodiscard]] Fp8Block block() const { return block_; }

  struct Planes {
    Chunk codes;
    Chunk scales;
  };
  // Where the bytes of one expert's piece start, for as long as this lives. Null unless the piece
  // is whole rows of blocks.
  [[nodiscard]] const Planes* planes_of(const Piece& piece) const;

 private:
  void read_checked(int64_t offset, std::span<std::byte> out) const override;
  // Rows of the grid, over all the leading axes.
  [[nodiscard]] std::vector<float> read_scales(int64_t first, int64_t count) const;

  ContainerTensor codes_;
  ContainerTensor scales_;
  Fp8Block block_;
  mutable ForkSafeMutex mutex_;
  mutable std::map<int64_t, Planes> planes_;  // By their first line.
};

// Replaces each FP8 tensor and its scales by one that is decoded as it is read. `block` is what the
// config declares, without which an FP8 tensor is an error.
void decode_fp8_tensors(Container& container, std::optional<Fp8Block> block);

}  // namespace reloom

#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "codecs/codec.h"
#include "kernels/changes.h"

// Encoding values so that what training left alone keeps the bytes of the release that it began
// from. It works on windows in memory, with any codec that encodes.
namespace reloom {

// What encoding did to some values.
struct Outcome {
  Loss loss;
  Survival survival;
  // The rest only against a release.
  int64_t blocks = 0;    // That they lie in. Each is the values under one scale.
  int64_t kept = 0;      // Those that have the release's bytes.
  int64_t rescaled = 0;  // Matrices.

  void add(const Outcome& more);
};

// Every `step`th row or column.
struct Progression {
  int64_t first = 0;
  int64_t count = 0;
  int64_t step = 1;

  // Those that lie in the range, counted from its start.
  [[nodiscard]] Progression within(const Range& range) const;
};

// A part of a window whose outcome is told apart, such as the gate's rows among up's.
struct Portion {
  Progression rows;
  Progression columns;
  Outcome outcome{};
};

// Whether values up to `peak` fit under the scale that a window has for its whole matrix, which
// needs only those cells. Its own largest value does, however it was rounded.
bool holds_peak(const Codec& codec, const Window& window, float peak);

// One for each thread. What it writes for a block depends on that block alone.
class Keeper {
 public:
  struct Job {
    const Codec& codec;
    SourceLines values;  // Whole blocks, in bf16 or f32.
    DType dtype;         // The one that they were trained or saved in.
    Window released;
    // In the same dtypes. It may lie on the release's cells, but for those of the whole matrix.
    Window out;
    // If the matrix's scale does not hold it: the peak of all the matrices that share that scale.
    std::optional<float> outgrown{};
  };

  // The most that it holds, for a matrix of this size.
  static int64_t memory_for(const Codec& codec, const Block& matrix);

  // Fills all the cells of `out`, and adds to the portions, which must tile the window. False if a
  // value cannot be held.
  [[nodiscard]] bool encode(const Job& job, std::span<Portion> portions);

 private:
  struct Patch;
  using Planes = std::array<std::vector<std::byte>, Window::kMostPlanes>;

  [[nodiscard]] Trained decode_release(const Patch& patch);
  // Each portion's, into outcomes_. False if no value has an update.
  bool measure(const Patch& patch, const Trained& trained, const float* written,
               std::span<const Portion> portions);
  [[nodiscard]] bool choose(const Patch& patch, const Trained& trained);
  [[nodiscard]] static Window spare_copy(const Patch& patch, Planes& planes);
  void merge(const Patch& patch, const Window& same_scale, const Window& fresh_scale) const;

  std::vector<float> released_;
  std::vector<float> held_;
  std::array<std::vector<float>, 2> decoded_;
  std::array<Planes, 2> candidates_;
  BlockScores scores_;
  std::vector<CellChoice> choices_;  // Row-major.
  std::vector<Outcome> outcomes_;
};

}  // namespace reloom

#pragma once

#include <optional>
#include <span>
#include <vector>

#include "base/team.h"
#include "kernels/product.h"
#include "source/gatherer.h"

namespace reloom {

// A matrix and its bias, if it has one, applied to some inputs.
struct Product {
  size_t parameter = 0;
  const Operand* in = nullptr;
  float* out = nullptr;  // A row for each input.
  int64_t expert = 0;
  // A gate's product brings that of its `up`, since the two may be stored interleaved.
  float* up_out = nullptr;
  size_t up = 0;
  bool adds_bias = true;
  std::optional<Range> rows{};  // Only these, which keep their places in `out`.
};

// Applies a source's weights. Each thread reads a slab of rows into its cache, in their own
// encoding, uses it and drops it.
class Projector {
 public:
  Projector(CheckedReader& reader, Team& team);

  [[nodiscard]] const Model& model() const { return source_.model(); }
  [[nodiscard]] Team& team() const { return team_; }

  // A norm, a bias or another small parameter, row-major. Empty if the model has none.
  std::vector<float> read_vector(std::optional<size_t> parameter, int64_t expert = 0);
  // From a task of the team.
  void read_row(size_t parameter, int64_t row, float* out, size_t member);
  void apply(std::span<const Product> products);

 private:
  struct Job;

  Job plan(const Product& product);
  static std::array<SourceLines, 2> fetch(const Job& job, Range rows, Worker& worker);
  static void run(const Job& job, Range rows, Worker& worker);

  const Source& source_;
  Team& team_;
  std::vector<Worker> workers_;
};

}  // namespace reloom

#pragma once

#include <span>
#include <vector>

#include "base/fork.h"
#include "base/mapped_file.h"
#include "base/runner.h"
#include "source/checked_reader.h"

namespace reloom {

// A model's expert matrices, mapped from their files and used in their own encoding. Biases are
// the caller's. Calls from several threads take turns, and all that one read has passed its CRC.
class ExpertStore {
 public:
  // A layer's gate, up or down, or its gate and up together. These are its ways.
  struct Matrices {
    int layer = 0;
    std::vector<std::string_view> names;  // Within the layer.
  };
  // The next `count` vectors go to this expert.
  struct Visits {
    int64_t expert = 0;
    int64_t count = 0;
  };
  // How ways and axes are arranged in memory.
  struct Form {
    bool interleaved = false;
    bool transposed = false;
  };

  explicit ExpertStore(const Source& source);

  // The rows and columns of one expert's matrix.
  [[nodiscard]] std::pair<int64_t, int64_t> size(const Matrices& matrices) const;

  // From [vector, column] to [way, vector, row].
  void apply(const Matrices& matrices, std::span<const Visits> visits, std::span<const float> in,
             std::span<float> out, Runner& runner);
  // From [way, vector, row] to [vector, column], summed over the ways: the gradient of apply().
  void apply_transposed(const Matrices& matrices, std::span<const Visits> visits,
                        std::span<const float> in, std::span<float> out, Runner& runner);
  // These rows of each way, and these columns, of each of the experts.
  void decode(const Matrices& matrices, std::span<const int64_t> experts, Range rows, Range columns,
              Form form, DType dtype, std::span<std::byte> out, Runner& runner);

 private:
  [[nodiscard]] std::vector<size_t> parameters_of(const Matrices& matrices) const;
  // Checks the experts and the files, and returns the number of vectors.
  int64_t admit(const Matrices& matrices, std::span<const Visits> visits) const;
  void check_files(const Matrices& matrices, std::span<const Visits> visits) const;
  // After the reads: returns only if they were of the checkpoint's bytes.
  void confirm(const Matrices& matrices, std::span<const Visits> visits);

  std::unique_ptr<const Source> source_;
  CheckedReader reader_;
  Turns<> turns_;
};

}  // namespace reloom

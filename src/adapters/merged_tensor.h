#pragma once

#include <memory>
#include <vector>

#include "adapters/changes.h"
#include "adapters/merge_base.h"

namespace reloom {

// A tensor from join_rows as one matrix for each expert, in the order of its bytes. A vector is a
// matrix of one line.
struct StackedLines {
  explicit StackedLines(const StoredTensor& tensor);

  [[nodiscard]] Box box(int64_t expert, Range some_lines, Range values) const;

  bool has_experts;
  bool is_matrix;
  bool are_rows;
  int64_t experts;
  int64_t lines;
  int64_t length;
};

// The f32 bytes of a parameter in row-major order, plus an update that is flat.
BlobPtr merged_kernel(std::shared_ptr<MergeBase> base, Update update);

// The f32 bytes of a matrix in row-major order, with the trained rows in place of its own.
BlobPtr with_trained_rows(std::shared_ptr<MergeBase> base, TrainedRows rows);

// The f32 bytes of a tensor from join_rows: the base's values plus the updates, computed on each
// read. The updates' rows are the tensor's, and no two have an expert in common. If one has
// magnitudes, its lines are rows.
class MergedTensor final : public Blob {
 public:
  MergedTensor(std::shared_ptr<MergeBase> base, StoredTensor tensor, std::vector<Update> updates);

  void settle(const Runner* runner) const override;

  [[nodiscard]] const Source& base() const;
  [[nodiscard]] bool updates(int64_t expert) const { return update_of(expert) != nullptr; }
  // These three are for an expert that it updates.
  // Whether there is more to the update than the product that the other two tell of.
  [[nodiscard]] bool rescales(int64_t expert) const {
    return update_of(expert)->magnitudes.has_value();
  }
  void add_update(int64_t expert, Range lines, Range values, std::byte* to) const;
  // For each line, about the sum of its update's squares. It reads the factors alone.
  [[nodiscard]] std::vector<double> update_energies(int64_t expert) const;

 private:
  void read_checked(int64_t offset, std::span<std::byte> out) const override;
  void read_sum(int64_t expert, Range lines, Range values, std::byte* to) const;
  void read_rescaled(const Magnitudes& magnitudes, int64_t expert, Range lines, Range values,
                     std::byte* to) const;
  // The first call reads the whole matrix.
  const std::vector<float>& column_scales(const Magnitudes& magnitudes) const;
  [[nodiscard]] const Update* update_of(int64_t expert) const {
    return by_expert_[static_cast<size_t>(expert)];
  }

  std::shared_ptr<MergeBase> base_;
  StoredTensor stored_;
  StackedLines stack_;
  std::vector<Update> updates_;
  std::vector<const Update*> by_expert_;
  mutable Turns<> measuring_;
  mutable std::vector<float> column_scales_;
};

}  // namespace reloom

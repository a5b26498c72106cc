#pragma once

#include <optional>

#include "base/fork.h"
#include "base/runner.h"
#include "base/team.h"
#include "reloom/reloom.h"
#include "save/arrangement.h"
#include "source/checked_reader.h"

namespace reloom {

// Reads the tensors of a target into memory, in any order. Calls from several threads take turns.
class TensorReader {
 public:
  TensorReader(const Checkpoint& checkpoint, const Target& target);

  [[nodiscard]] const std::vector<OutputTensor>& tensors() const { return arrangement_.tensors(); }
  [[nodiscard]] size_t size() const { return arrangement_.tensors().size(); }
  [[nodiscard]] TensorInfo info(size_t index) const;
  Tensor read(size_t index, Runner& runner, KeptTeam* team = nullptr);

 private:
  [[nodiscard]] Tensor allocated(size_t index) const;

  std::shared_ptr<const Source> source_;
  Arrangement arrangement_;
  CheckedReader reader_;
  Turns<> turns_;
  bool replicas_checked_ = false;
  std::optional<Tensor> scales_;  // Of the codes that were encoded last.
};

}  // namespace reloom

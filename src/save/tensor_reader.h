#pragma once

#include <map>
#include <optional>

#include "base/fork.h"
#include "base/runner.h"
#include "base/team.h"
#include "plan/peaks.h"
#include "reloom/reloom.h"
#include "save/arrangement.h"
#include "source/checked_reader.h"

namespace reloom {

// Reads the tensors of a target into memory, in any order. Calls from several threads take turns.
class TensorReader {
 public:
  TensorReader(const Checkpoint& checkpoint, const Target& target,
               const Checkpoint* release = nullptr);

  [[nodiscard]] const std::vector<OutputTensor>& tensors() const { return arrangement_.tensors(); }
  [[nodiscard]] size_t size() const { return arrangement_.tensors().size(); }
  [[nodiscard]] TensorInfo info(size_t index) const;
  Tensor read(size_t index, Runner& runner, KeptTeam* team = nullptr);

 private:
  [[nodiscard]] Tensor allocated(size_t index) const;
  void encode(size_t first_plane, Runner& runner, KeptTeam* team);

  std::shared_ptr<const Source> source_;
  LongShapes long_shapes_;
  Arrangement arrangement_;
  CheckedReader reader_;
  Turns<> turns_;
  bool replicas_checked_ = false;
  std::optional<Peaks> peaks_;
  // The planes that were encoded last and not yet asked for, by their index.
  std::map<size_t, Tensor> encoded_;
};

}  // namespace reloom

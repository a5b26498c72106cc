#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/blob.h"
#include "containers/container.h"

// What DeepSpeed's files say of the weights. Errors name the file.
namespace reloom::deepspeed {

constexpr int64_t kMostRanks = 1 << 16;

// What all ranks of one save state alike, such as the step: each value by what it is.
using Marks = std::map<std::string, std::string>;

struct NamedShape {
  std::string name;
  Dims shape;
};
using Groups = std::vector<std::vector<NamedShape>>;

// What each rank of ZeRO-3 has for itself in its *_model_states.pt.
struct RankStates {
  Marks marks;
  Container frozen;  // Whole up to ZeRO-2, and then a flat piece of each.
};

// A *_model_states.pt.
struct ModelStates {
  RankStates own;
  Container module;  // The state dict: rounded copies, or ZeRO-3's placeholders.
  std::vector<std::string> buffers;
  std::optional<Groups> trained;  // In the order of the flat groups. Empty without ZeRO.
  std::optional<std::vector<NamedShape>> frozen_shapes;
  // ZeRO-2 and 3 omit the list only if told to exclude what is frozen. The config may be a path.
  bool lists_frozen = false;
  bool omits_frozen_list = false;
  bool has_emptied_module = false;
  std::vector<std::pair<std::string, std::string>> shared;  // From an alias to its source.
  std::optional<int64_t> updates;                           // The steps that were not skipped.
  bool has_optimizer = false;
  // Without ZeRO, the masters have no names. Each is of one tensor, or else of a flat group.
  std::vector<ContainerTensor> masters;
  bool masters_are_flat = false;
};

// A *_optim_states.pt.
struct OptimizerStates {
  Marks marks;
  int64_t ranks = 0;
  bool cuts_each_tensor = false;  // As ZeRO-3 does.
  bool lists_frozen = false;      // As in ModelStates.
  std::optional<int64_t> updates;
  std::vector<ContainerTensor> partitions;     // Flat, and one for each group.
  std::vector<std::vector<int64_t>> paddings;  // After each tensor of each group, if stated.
};

// `may_be_sequence_parallel`: the files' names allow that its "model-parallel" ranks are Ulysses'.
ModelStates read_model_states(const BlobPtr& blob, bool may_be_sequence_parallel);
RankStates read_rank_states(const BlobPtr& blob);
OptimizerStates read_optimizer_states(const BlobPtr& blob);

}  // namespace reloom::deepspeed

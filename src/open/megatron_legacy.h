#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/json.h"
#include "layouts/megatron/parallel.h"
#include "open/shards.h"

namespace reloom {

// Megatron's older format: a folder `mp_rank_TT[_PPP][_EEE]` with one torch.save file for each
// rank.
class LegacyIteration {
 public:
  explicit LegacyIteration(const fs::path& folder);

  [[nodiscard]] const Json& args() const { return args_; }
  [[nodiscard]] bool has_optimizer() const { return has_optimizer_; }
  [[nodiscard]] Embedding embedding() const;
  // One rank's share of the embedding and of the output layer.
  [[nodiscard]] Container ends() const;
  // Of all ranks' tensors.
  [[nodiscard]] std::vector<std::string> names() const;
  [[nodiscard]] Checkpoint join(const ModelDescription& description) const;

 private:
  struct Rank {
    std::string name;
    std::map<std::string, Container> state_dicts;
  };

  fs::path folder_;
  Json args_;
  bool has_optimizer_ = false;
  MegatronParallel parallel_;
  std::vector<Rank> ranks_;
};

bool is_legacy_iteration(const fs::path& folder);

}  // namespace reloom

#pragma once

#include <vector>

#include "live/delivery.h"

namespace reloom {

// What a rank gives to a job's values.
struct Supply {
  int rank = 0;
  Message message;
};

// Which of a trainer's ranks hold which values, and so can send them.
class Holders {
 public:
  // A box of a weight's values, on whole blocks.
  struct Plot {
    Box box;
    std::vector<int> ranks;  // Those that hold most of it, in ascending order.
    bool shared = false;     // They lack some of it.
  };

  // For each shard, the ranks that have it. A checkpoint is one shard.
  Holders(const Delivery& delivery, std::vector<std::vector<int>> ranks);

  [[nodiscard]] int rank_count() const { return everyone_.back() + 1; }
  // Tiles a weight with plots of about `most_bytes` at most, each of which is a box in all its
  // served tensors. A plot spans shards only where a block does.
  [[nodiscard]] std::vector<Plot> plots(const ServedWeight& weight, int64_t most_bytes) const;
  // How `rank` gets a box's values, row-major. `turn` chooses among the replicas of what it lacks.
  [[nodiscard]] std::vector<Supply> supplies(const OutputTensor& values, const Box& box, int rank,
                                             size_t turn) const;

 private:
  struct Stake {
    Box box;  // Around the values.
    const Fragment* fragment = nullptr;
    int64_t count = 0;
  };

  [[nodiscard]] std::vector<Stake> stakes_in(const StoredTensor& stored, const Box& box) const;
  // The fragment, and the replicas that are stored as it is.
  [[nodiscard]] std::vector<const Fragment*> twins_of(const Fragment& fragment) const;
  [[nodiscard]] const std::vector<int>& ranks_of(const Fragment& fragment) const;
  [[nodiscard]] std::vector<int> ranks_with(const Fragment& fragment) const;
  [[nodiscard]] Plot plot_of(const StoredTensor& stored, const Box& box) const;
  [[nodiscard]] std::vector<Plot> fine_plots(const ServedWeight& weight, int64_t most_bytes) const;

  const Delivery& delivery_;
  std::vector<std::vector<int>> ranks_;
  std::vector<int> everyone_;
  std::vector<const Fragment*> replicas_;  // In the order of their regions.
};

}  // namespace reloom

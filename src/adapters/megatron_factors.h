#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "adapters/factor.h"
#include "layouts/layout.h"

namespace reloom {

// Presents parts of sharded tensors as factors, whose values are gathered as they are read.
class GatheredFactors {
 public:
  // These of a factor's indices are a tensor's rows from `position` on.
  struct Run {
    std::string key;
    Range indices;
    int64_t position = 0;
  };
  // The axes in front of a tensor's rows.
  struct Leading {
    std::optional<int64_t> layer;    // The one to take, if the layers are stacked.
    std::optional<int64_t> experts;  // How many there are, if each has its own.
  };

  explicit GatheredFactors(const Container& tensors);

  // Its rank is the tensors' columns, or 1 for vectors. Layers must come in order.
  Factor add(const Leading& leading, const std::vector<Run>& runs);
  // Checks that the chunks hold every value. No factor can be read before.
  void bind() &&;

 private:
  class Reader;
  class Values;

  const Container& tensors_;
  std::vector<Parameter> parameters_;
  std::map<std::string, StoredTensor> stored_;
  std::shared_ptr<Reader> reader_;
};

// With its index and its rank exchanged.
Factor transposed(Factor factor);

// A factor of `blocks` times the rank, in which each of that many equal parts of the indices has
// steps of the rank to itself. The product of two such is block-diagonal.
Factor in_blocks(const Factor& factor, int64_t blocks);

}  // namespace reloom

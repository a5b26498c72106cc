#pragma once

#include <array>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/fork.h"
#include "containers/container.h"
#include "tensor/piece.h"

namespace reloom {

// One side of a low-rank product, as a view of an adapter's tensor. Its axes are the expert, the
// index (a row or a column of the matrix that it changes) and the rank.
struct Factor {
  std::string name;
  BlobPtr blob;
  DType dtype = DType::kF32;
  int64_t offset = 0;  // Of its first value, in bytes.
  int64_t experts = 1;
  int64_t length = 0;
  int64_t rank = 0;
  // In values.
  int64_t expert_step = 0;
  int64_t index_step = 0;
  int64_t rank_step = 0;

  // `count` of its indices, from `first` on by `step`.
  [[nodiscard]] Factor slice(int64_t first, int64_t count, int64_t step) const;
  bool operator==(const Factor&) const = default;
};

// The indices of `factor` that go with one parameter's rows, where they are a stored tensor's rows
// and `pieces` are all that it has of the parameter.
Factor rows_in(const Factor& factor, std::span<const Piece> pieces);

// Some of a factor's values in f32, as [expert, rank, index].
class FactorBlock {
 public:
  // A value that is not finite is an error.
  FactorBlock(const Factor& factor, Range experts, Range indices);

  [[nodiscard]] const Range& indices() const { return indices_; }
  // From one step of the rank to the next.
  [[nodiscard]] int64_t stride() const { return stride_; }
  [[nodiscard]] const float* at(int64_t expert, int64_t index) const {
    return values_.data() + (expert - experts_.begin) * rank_ * stride_ + (index - indices_.begin);
  }
  bool operator==(const FactorBlock&) const = default;

 private:
  Range experts_;
  Range indices_;
  int64_t rank_;
  int64_t stride_;
  std::vector<float> values_;
};

// Reads them both, a block at a time.
bool have_same_values(const Factor& a, const Factor& b);

// Reads blocks on demand, for any thread, and keeps the latest within a fixed amount of memory.
class FactorCache {
 public:
  // The block that holds this index of this expert. Equal views of one tensor share their blocks.
  std::shared_ptr<const FactorBlock> block(const Factor& factor, int64_t expert, int64_t index);
  // Of a factor of rank 1.
  float value(const Factor& factor, int64_t expert, int64_t index) {
    return *block(factor, expert, index)->at(expert, index);
  }

 private:
  using Key = std::pair<const Blob*, std::array<int64_t, 8>>;
  struct Entry {
    Key key;
    int64_t bytes = 0;
    ForkSafeMutex loading;
    std::shared_ptr<const FactorBlock> block;
  };
  using Entries = std::list<std::shared_ptr<Entry>>;

  std::shared_ptr<Entry> entry_for(const Key& key, int64_t bytes);

  ForkSafeMutex mutex_;
  Entries latest_first_;
  std::map<Key, Entries::iterator> places_;
  int64_t bytes_ = 0;
};

}  // namespace reloom

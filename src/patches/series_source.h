#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "adapters/merge_base.h"
#include "checkpoint/checkpoint.h"
#include "patches/catalog.h"

namespace reloom {

// Where a checkpoint holds a series.
struct HeldSeries {
  Series::Kind kind = Series::Kind::kValues;
  size_t parameter = 0;
  DType dtype = DType::kU8;            // Of values, as they are read.
  const CodedTensor* coded = nullptr;  // Of cells, one of the tensors that hold them.
  size_t plane = 0;
  bool strided = false;  // Its rows are stored as columns, so many must be read at once.
};

// A checkpoint as series, whatever its layout. Any thread may read.
class SeriesSource {
 public:
  explicit SeriesSource(const Checkpoint& checkpoint);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const Source& weights() const { return weights_.source(); }

  // In its own dtypes and encodings. It leaves out copies that equal the parameter which stands in
  // for them, and reads those to find out.
  [[nodiscard]] Catalog catalog(const Runner& runner);
  // By series; empty for multi-token prediction, if it has none. Throws unless the catalog is of
  // all its weights and of no others. `owner` names the catalog's.
  [[nodiscard]] std::vector<std::optional<HeldSeries>> find(const Catalog& catalog,
                                                            std::string_view owner) const;

  // Whole pages.
  void read(const HeldSeries& held, Range bytes, std::byte* to);
  // Returns once all that was read has passed its CRCs.
  void settle(const Runner& runner);

 private:
  [[nodiscard]] HeldSeries hold(const Series& series, bool quantized, std::string_view owner) const;
  [[nodiscard]] bool repeats_original(size_t parameter, const Runner& runner);

  std::string name_;
  MergeBase weights_;
  std::unique_ptr<MergeBase> calibration_;  // Null if there is none.
};

}  // namespace reloom

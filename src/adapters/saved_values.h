#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "adapters/lone_adapter.h"
#include "source/gatherer.h"

// The values that an adapter holds in full.
namespace reloom {

// Only what the adapter replaces can be read from it.
std::shared_ptr<const Source> saved_values(const LoneAdapter& adapter);

// Reads parameters by name, for one thread.
class ValueReader {
 public:
  explicit ValueReader(std::shared_ptr<const Source> source);
  ValueReader(const ValueReader&) = delete;
  ValueReader& operator=(const ValueReader&) = delete;
  ~ValueReader() = default;

  [[nodiscard]] bool has(const Parameter& parameter) const;
  // In row-major order, after rounding to `dtype`. Whole numbers are as they are.
  std::vector<double> read(const std::string& name, Range values, DType dtype = DType::kF32);
  // Checks the CRCs of what was read.
  void settle() { reader_.settle(); }

 private:
  std::shared_ptr<const Source> source_;
  CheckedReader reader_;
  Worker worker_;
};

// Without the base's weights, only PEFT's copy of them counts as equal.
bool equals_base(const LoneAdapter& adapter, const Replacement& replacement);

}  // namespace reloom

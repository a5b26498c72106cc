#pragma once

#include <cstdint>
#include <vector>

#include "base/file.h"
#include "save/served_pair.h"

namespace reloom {

// The elements in which a pair differs, each with its flat index and its new value.
struct ChangedElements {
  // Some of one tensor's, in rising order. The spool has their indices, and then their values.
  struct Batch {
    size_t tensor = 0;
    int64_t first = 0;  // The least index.
    int64_t count = 0;
    int64_t spooled_at = 0;
  };

  std::vector<Batch> batches;   // By tensor and index.
  std::vector<int64_t> counts;  // For each tensor.
  // Of each side's names, dtypes and bytes.
  std::uint32_t crc_before = 0;
  std::uint32_t crc_after = 0;
};

// Indices take 32 bits where those reach every element.
DType index_dtype(const SafetensorsEntry& tensor);

// With no `spool`, they are only counted.
ChangedElements find_changed_elements(const ServedPair& pair, const File* spool, Runner& runner);

}  // namespace reloom

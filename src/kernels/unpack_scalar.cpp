#include <cstring>

#include "kernels/unpack.h"

namespace reloom::scalar {

bool decode_grouped(const GroupedRow& row, std::int64_t begin, std::int64_t end, std::byte* out) {
  for (std::int64_t at = begin; at < end; ++at) {
    std::int64_t group = (row.lead + at) / row.width;
    if (row.indices != nullptr) {
      std::int32_t index = 0;
      std::memcpy(&index, row.indices + at * 4, sizeof index);
      if (index < 0 || index >= row.groups) return false;
      group = index;
    }
    const std::int64_t bit = row.shift == GroupedRow::kStream ? at * row.bits : at * 32 + row.shift;
    const auto code = static_cast<float>(field_at(row.codes, bit, row.bits));
    const float value = (code - row.zeros[group]) * row.scales[group];
    std::memcpy(out + at * 4, &value, sizeof value);
  }
  return true;
}

void decode_nibbles(const NibbleRun& run, std::int64_t begin, std::int64_t end, std::byte* out) {
  for (std::int64_t at = begin; at < end; ++at) {
    const std::uint32_t code = field_at(run.codes, ((run.first + at) ^ 1) * 4, 4);
    const float value = run.table[code] * run.scales[(run.lead + at) / run.width];
    std::memcpy(out + at * 4, &value, sizeof value);
  }
}

}  // namespace reloom::scalar

#include "plan/unrounding.h"

#include <algorithm>
#include <cstring>
#include <tuple>
#include <vector>

#include "kernels/kernels.h"

namespace reloom {
namespace {

constexpr int64_t kStepValues = 16 * kKiB;

// A value that overflows equals no finite one.
void cast(const std::byte* in, DType from, int64_t count, DType to, std::byte* out) {
  std::ignore = convert_lines({plain_encoding(from), {{in}}, {}, 1, count}, to, {{out}});
}

template <size_t kSize>
void take_where_equal(const std::byte* released, const std::byte* rounded,
                      std::span<std::byte> values) {
  for (size_t at = 0; at < values.size(); at += kSize) {
    const bool unchanged = std::memcmp(&values[at], rounded + at, kSize) == 0;
    std::memmove(&values[at], unchanged ? released + at : &values[at], kSize);
  }
}

}  // namespace

void RoundedRelease::restore(int64_t offset, std::span<std::byte> values) const {
  const int64_t size = size_of(dtype);
  const size_t step = std::min(static_cast<size_t>(kStepValues * size), values.size());
  std::vector<std::byte> released(step);
  std::vector<std::byte> narrow(step);
  std::vector<std::byte> rounded(step);
  for (size_t done = 0; done < values.size(); done += step) {
    const std::span part = values.subspan(done, std::min(step, values.size() - done));
    const int64_t count = std::ssize(part) / size;
    bytes.blob->read(bytes.offset + offset + static_cast<int64_t>(done),
                     {released.data(), part.size()});
    cast(released.data(), dtype, count, trained_in, narrow.data());
    cast(narrow.data(), trained_in, count, dtype, rounded.data());
    (size == 2 ? take_where_equal<2> : take_where_equal<4>)(released.data(), rounded.data(), part);
  }
}

}  // namespace reloom

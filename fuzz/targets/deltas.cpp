// Two bytes that choose a width and a size, and then a delta. The same bytes serve as new values.
#include "codecs/deltas.h"

#include <algorithm>
#include <cstdlib>
#include <span>
#include <vector>

#include "harness.h"

namespace reloom::fuzz {
namespace {

using Bytes = std::vector<std::byte>;

void check_exact(const Bytes& before, const Bytes& after, std::int64_t width) {
  Bytes snapshot = before;
  Bytes delta(after.size());
  const auto found = advance_snapshot(snapshot, after, width, delta);
  if (snapshot != after) std::abort();
  if (!found) return;
  Bytes data = before;
  delta.resize(found->size);
  if (apply_delta(delta, width, data) != found->changed || data != after) std::abort();
}

}  // namespace

void run(const std::string& input) {
  if (input.size() < 2) return;
  const std::int64_t width = 1 << (input[0] & 3);
  const auto rest = std::as_bytes(std::span(input)).subspan(2);
  const Bytes before(16 * static_cast<unsigned char>(input[1]) * width, std::byte{0x7F});
  Bytes after = before;
  try {
    apply_delta(Bytes(rest.begin(), rest.end()), width, after);
  } catch (const Error&) {
    if (after != before) std::abort();
    std::copy_n(rest.begin(), std::min(rest.size(), after.size()), after.begin());
  }
  check_exact(before, after, width);
}

}  // namespace reloom::fuzz

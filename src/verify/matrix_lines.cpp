#include "verify/matrix_lines.h"

#include <algorithm>

#include "base/stop_point.h"

namespace reloom {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);

std::span<float> read_lines(const MatrixAt& matrix, Axis along, Range lines, Range within) {
  const int64_t count = lines.size * within.size;
  Request request{.parameter = matrix.parameter,
                  .region = {},
                  .to = matrix.worker->buffer.reserve(count * kFloatBytes)};
  request.region[kExpert] = {matrix.expert, 1};
  request.region[other_axis(along)] = lines;
  request.region[along] = within;
  request.strides[other_axis(along)] = within.size;
  request.strides[along] = 1;
  matrix.worker->gatherer.gather({&request, 1});
  return {reinterpret_cast<float*>(request.to), static_cast<size_t>(count)};
}

}  // namespace

const Fragment* MatrixAt::coded() const {
  const std::span<const Fragment> fragments = source->fragments(parameter, expert);
  const Fragment& first = fragments.front();
  const bool alike = std::ranges::all_of(fragments, [&](const Fragment& fragment) {
    return fragment.coded != nullptr && fragment.coded->codec().decodes_like(first.coded->codec());
  });
  return alike ? &first : nullptr;
}

std::span<float> MatrixAt::read(Range rows, Range columns) const {
  return read_lines(*this, kColumn, rows, columns);
}

std::span<float> MatrixLines::line(int64_t index) {
  if (index < held_.begin || index >= held_.end()) {
    stop_point();
    // Lines that are stored across are read in as many pieces as they are long.
    const Storage& storage = matrix_.source->storage(matrix_.parameter);
    const bool across = storage.column_major || storage.transposed != (along_ == kRow);
    const int64_t most = (across ? kMostBytes : 256 * kKiB) / (length() * kFloatBytes);
    const int64_t grown = index == held_.end() ? 8 * held_.size : 0;
    const int64_t wanted = std::max<int64_t>(std::min(grown, most), 1);
    held_ = intersect({index, wanted}, {0, count()});
    values_ = read_lines(matrix_, along_, held_, {0, length()});
  }
  return values_.subspan(static_cast<size_t>((index - held_.begin) * length()),
                         static_cast<size_t>(length()));
}

}  // namespace reloom

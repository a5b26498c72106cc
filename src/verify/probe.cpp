#include "verify/probe.h"

#include <cmath>
#include <numeric>

#include "kernels/reductions.h"

namespace reloom {
namespace {

constexpr int64_t kBandValues = 64 * kKiB;

Range widened(const Range& range, int64_t index) {
  const int64_t begin = std::min(range.begin, index);
  return {begin, std::max(range.end(), index + 1) - begin};
}

}  // namespace

Probe::Probe(const Source& source, std::span<const Element> elements) : count_(elements.size()) {
  // Which stored matrix, and which line of it.
  const auto place = [&](size_t number) {
    const Element& element = elements[number];
    const Storage& storage = source.storage(element.parameter);
    return std::tuple(storage.interleaved ? SIZE_MAX : element.parameter, storage.transposed,
                      storage.transposed ? element.column : element.row);
  };
  std::vector<size_t> numbers(elements.size());
  std::iota(numbers.begin(), numbers.end(), 0);
  std::ranges::sort(numbers, {}, place);
  for (std::span<const size_t> rest = numbers; !rest.empty();) {
    auto limit = place(rest.front());
    const auto& size = source.model()[elements[rest.front()].parameter].size;
    std::get<2>(limit) += ceil_div(kBandValues, size[std::get<1>(limit) ? kRow : kColumn]);
    const auto count =
        static_cast<size_t>(std::ranges::lower_bound(rest, limit, {}, place) - rest.begin());
    add_band(source, elements, rest.first(count));
    rest = rest.subspan(count);
  }
}

void Probe::add_band(const Source& source, std::span<const Element> elements,
                     std::span<const size_t> numbers) {
  const Element& first = elements[numbers.front()];
  Region region = {{{0, 1}, {first.row, 1}, {first.column, 1}}};
  std::vector<size_t> parameters;
  for (const size_t number : numbers) {
    const auto [parameter, row, column] = elements[number];
    region = {region[kExpert], widened(region[kRow], row), widened(region[kColumn], column)};
    if (std::ranges::count(parameters, parameter) == 0) parameters.push_back(parameter);
  }
  std::ranges::sort(parameters);
  const Storage& storage = source.storage(first.parameter);
  if (is_packed(storage.encoding)) {
    const int64_t begin = region[kColumn].begin / kMxfp4Block * kMxfp4Block;
    region[kColumn] = {begin, round_up(region[kColumn].end(), kMxfp4Block) - begin};
  }

  // Laid out as they are stored, so that reading is a plain copy.
  const int64_t ways = std::ssize(parameters);
  const int64_t way_stride = storage.transposed ? 1 : region[kColumn].size;
  const std::array<int64_t, 3> strides = {0, way_stride * ways,
                                          storage.transposed ? region[kRow].size * ways : 1};
  Band& band = bands_.emplace_back();
  band.values = ways * region[kRow].size * region[kColumn].size;
  const bool narrow = std::ranges::all_of(parameters, [&](size_t parameter) {
    return exact_dtype(source.storage(parameter).encoding) == DType::kBF16;
  });
  for (const size_t parameter : parameters) {
    band.starts.push_back(std::ssize(band.requests) * way_stride);
    band.requests.push_back(
        {parameter, region, nullptr, strides, narrow ? DType::kBF16 : DType::kF32});
  }
  for (const size_t number : numbers) {
    const auto [parameter, row, column] = elements[number];
    const int64_t way = std::ranges::find(parameters, parameter) - parameters.begin();
    band.picks.emplace_back(number, way * way_stride + (row - region[kRow].begin) * strides[kRow] +
                                        (column - region[kColumn].begin) * strides[kColumn]);
  }
}

std::vector<float> Probe::read(int64_t expert, Worker& worker) const {
  std::vector<float> values(count_);
  for (const Band& band : bands_) {
    const DType dtype = band.requests.front().dtype;
    std::byte* data =
        worker.buffer.reserve(std::max(band.values, 2 * kBandValues) * size_of(dtype));
    worker.requests = band.requests;
    for (size_t way = 0; Request & request : worker.requests) {
      request.region[kExpert].begin = expert;
      request.to = data + band.starts[way++] * size_of(dtype);
    }
    worker.gatherer.gather(worker.requests);
    for (const auto& [number, place] : band.picks) {
      const float value = Values{data, band.values, dtype}[place];
      values[number] = std::isfinite(value) ? value : 0;
    }
  }
  return values;
}

}  // namespace reloom

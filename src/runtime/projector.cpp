#include "runtime/projector.h"

namespace reloom {
namespace {

// A slab of this size stays in a core's own cache between the read and the product.
constexpr int64_t kSlabBytes = 256 * kKiB;
// Whole tiles of the kernel, and whole cache lines of output.
constexpr int64_t kSlabRowUnit = 16;
// With many inputs, a larger slab would keep a request to stop waiting.
constexpr int64_t kMostMultiplications = int64_t{1} << 32;

// The bytes of a row in one plane.
int64_t row_bytes(Encoding encoding, size_t plane, int64_t columns) {
  if (is_packed(encoding)) return packed_bytes(plane, columns);
  return columns * size_of(exact_dtype(encoding));
}

}  // namespace

// One matrix, or a gate and its up.
struct Projector::Job {
  struct Way {
    size_t parameter = 0;
    std::vector<float> bias;
    float* out = nullptr;
  };

  std::vector<Way> ways;
  const Operand* in = nullptr;
  int64_t expert = 0;
  int64_t rows = 0;
  int64_t slab_rows = 0;
  Encoding encoding = Encoding::kF32;
  bool interleaved = false;
};

Projector::Projector(CheckedReader& reader, Team& team)
    : source_(reader.source()),
      team_(team),
      workers_(make_workers(static_cast<int>(team.size()), reader)) {}

std::vector<float> Projector::read_vector(std::optional<size_t> parameter, int64_t expert) {
  if (!parameter) return {};
  const int64_t rows = model()[*parameter].size[kRow];
  const int64_t columns = model()[*parameter].size[kColumn];
  std::vector<float> values(static_cast<size_t>(rows * columns));
  const Request request{*parameter,
                        {{{expert, 1}, {0, rows}, {0, columns}}},
                        reinterpret_cast<std::byte*>(values.data()),
                        {rows * columns, columns, 1}};
  workers_[0].gatherer.gather({&request, 1});
  return values;
}

void Projector::read_row(size_t parameter, int64_t row, float* out, size_t member) {
  const int64_t size = model()[parameter].size[kColumn];
  const Request request{
      parameter, {{{0, 1}, {row, 1}, {0, size}}}, reinterpret_cast<std::byte*>(out), {0, size, 1}};
  workers_[member].gatherer.gather({&request, 1});
}

Projector::Job Projector::plan(const Product& product) {
  Job job{.ways = {}, .in = product.in, .expert = product.expert};
  const auto add_way = [&](size_t parameter, float* out) {
    job.ways.push_back({parameter, {}, out});
    if (!product.adds_bias) return;
    job.ways.back().bias = read_vector(model().bias_of(parameter), product.expert);
  };
  add_way(product.parameter, product.out);
  if (product.up_out != nullptr) add_way(product.up, product.up_out);

  const Storage& storage = source_.storage(job.ways.front().parameter);
  job.encoding =
      common_encoding(storage.encoding, source_.storage(job.ways.back().parameter).encoding);
  job.interleaved = storage.interleaved;
  job.rows = model()[job.ways.front().parameter].size[kRow];

  // A few rows of a transposed matrix lie all over it, so it is read whole if memory allows.
  const int64_t share = team_.runner().memory() / static_cast<int64_t>(team_.size());
  const bool turned = storage.transposed || storage.column_major;
  int64_t slab_bytes = turned ? share - Gatherer::kScratch : kSlabBytes;
  const auto fragments = source_.fragments(job.ways.front().parameter, product.expert);
  if (!fragments.empty() && in_place(*fragments.front().values)) {
    slab_bytes = std::min(slab_bytes, 4 * kSlabBytes);
  }
  const int64_t columns = product.in->length() * std::ssize(job.ways);
  const int64_t most_rows = std::min(slab_bytes / row_bytes(job.encoding, kFusedCodes, columns),
                                     kMostMultiplications / columns / product.in->count());
  job.slab_rows = std::max<int64_t>(most_rows / kSlabRowUnit, 1) * kSlabRowUnit;
  return job;
}

void Projector::apply(std::span<const Product> products) {
  std::vector<Job> jobs;
  std::vector<std::pair<size_t, Range>> slabs;
  for (const Product& product : products) {
    const Job& job = jobs.emplace_back(plan(product));
    const Range rows = product.rows.value_or(Range{0, job.rows});
    for (int64_t row = rows.begin; row < rows.end(); row += job.slab_rows) {
      slabs.emplace_back(jobs.size() - 1, Range{row, std::min(job.slab_rows, rows.end() - row)});
    }
  }
  team_.for_each(slabs.size(), [&](size_t index, size_t member) {
    run(jobs[slabs[index].first], slabs[index].second, workers_[member]);
  });
}

std::array<SourceLines, 2> Projector::fetch(const Job& job, Range rows, Worker& worker) {
  const int64_t ways = std::ssize(job.ways);
  const int64_t columns = job.in->length();
  const Region region = {{{job.expert, 1}, rows, {0, columns}}};
  std::array<SourceLines, 2> weights;
  for (int64_t way = 0; way < ways; ++way) {
    const auto lines = worker.gatherer.view(job.ways[way].parameter, region);
    if (!lines) break;
    weights[way] = *lines;
    if (way + 1 == ways) return weights;
  }

  const bool packed = is_packed(job.encoding);
  const DType dtype = packed ? DType::kU8 : exact_dtype(job.encoding);
  const int64_t value_bytes = ways * rows.size * row_bytes(job.encoding, kFusedCodes, columns);
  const int64_t scale_bytes = packed ? value_bytes / kMxfp4BlockBytes : 0;
  std::byte* slab = worker.buffer.reserve(std::max(value_bytes + scale_bytes, 2 * kSlabBytes));

  // The ways lie in the slab as they do in the source, so that one plain read fetches both.
  worker.requests.clear();
  const auto request = [&](int64_t way, size_t plane, std::byte* start) -> Lines<const std::byte> {
    const int64_t bytes = row_bytes(job.encoding, plane, columns);
    const int64_t stride = job.interleaved ? ways * bytes : bytes;
    std::byte* to = start + way * (job.interleaved ? bytes : rows.size * bytes);
    worker.requests.push_back(
        {job.ways[way].parameter, region, to, {0, stride / size_of(dtype), 1}, dtype, plane});
    return {{to}, stride};
  };
  for (int64_t way = 0; way < ways; ++way) {
    const auto values = request(way, packed ? kFusedCodes : kValues, slab);
    weights[way] = {job.encoding, values, {}, rows.size, columns};
    if (packed) weights[way].scales = request(way, kFusedScales, slab + value_bytes);
  }
  worker.gatherer.gather(worker.requests);
  return weights;
}

void Projector::run(const Job& job, Range rows, Worker& worker) {
  const std::array<SourceLines, 2> weights = fetch(job, rows, worker);
  for (size_t way = 0; way < job.ways.size(); ++way) {
    const auto& [parameter, bias, out] = job.ways[way];
    multiply(weights[way], *job.in, out + rows.begin, job.rows);
    if (bias.empty()) continue;
    for (int64_t input = 0; input < job.in->count(); ++input) {
      float* to = out + input * job.rows;
      for (int64_t row = rows.begin; row < rows.end(); ++row) to[row] += bias[row];
    }
  }
}

}  // namespace reloom

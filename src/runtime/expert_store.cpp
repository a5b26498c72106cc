#include "runtime/expert_store.h"

#include <set>

#include "runtime/projector.h"

namespace reloom {
namespace {

// Columns that are turned into rows at once: a cache line of each row, even in MXFP4.
constexpr int64_t kBandColumns = 128;

// A process is often allowed only 1,024 descriptors.
constexpr size_t kMostFilesKeptOpen = 256;

std::unique_ptr<const Source> mapped_copy(const Source& source) {
  source.require_flawless();
  Container container = source.container();
  std::map<const Blob*, BlobPtr> mappings;
  size_t files_kept_open = 0;
  for (auto& [name, tensor] : container) {
    for (Chunk& chunk : tensor.chunks) {
      const auto [entry, is_new] = mappings.try_emplace(chunk.blob.get());
      if (is_new) entry->second = map_blob(*chunk.blob, files_kept_open < kMostFilesKeptOpen);
      if (is_new && entry->second) ++files_kept_open;
      if (entry->second) chunk.blob = entry->second;
    }
  }
  return std::make_unique<Source>(std::make_shared<Model>(source.model()), source.layout(),
                                  std::move(container));
}

// Asks for `part` of a block of one expert, which lies at `to` with its ways joined.
void request_part(std::span<const size_t> parameters, const Region& block, const Region& part,
                  ExpertStore::Form form, DType dtype, std::byte* to, Worker& worker) {
  const int64_t ways = std::ssize(parameters);
  const int64_t row = form.transposed ? 1 : block[kColumn].size;
  const std::array<int64_t, 3> strides = {0, form.interleaved ? ways * row : row,
                                          form.transposed ? ways * block[kRow].size : 1};
  int64_t first = 0;
  for (const Axis axis : kAxes) first += (part[axis].begin - block[axis].begin) * strides[axis];
  worker.requests.clear();
  for (const size_t parameter : parameters) {
    worker.requests.push_back({parameter, part, to + first * size_of(dtype), strides, dtype});
    first += form.interleaved ? row : block[kRow].size * row;
  }
  worker.gatherer.gather(worker.requests);
}

void require_size(size_t found, int64_t expected) {
  if (std::cmp_not_equal(found, expected)) {
    fail("the experts were given room for {} values, but the model needs {}", found, expected);
  }
}

// Starting a thread for each of a large machine's cores would take longer than a token's work.
int threads_for(const Runner& runner, int64_t weights) {
  return static_cast<int>(std::min<int64_t>(runner.threads(), ceil_div(weights + 1, kMiB)));
}

}  // namespace

ExpertStore::ExpertStore(const Source& source) : source_(mapped_copy(source)), reader_(*source_) {}

std::vector<size_t> ExpertStore::parameters_of(const Matrices& matrices) const {
  std::vector<size_t> parameters;
  parameters.reserve(matrices.names.size());
  for (const std::string_view name : matrices.names) {
    parameters.push_back(source_->model().index(matrices.layer, name));
  }
  return parameters;
}

std::pair<int64_t, int64_t> ExpertStore::size(const Matrices& matrices) const {
  const auto& size = source_->model()[parameters_of(matrices).front()].size;
  return {size[kRow], size[kColumn]};
}

int64_t ExpertStore::admit(const Matrices& matrices, std::span<const Visits> visits) const {
  const int64_t experts = source_->model()[parameters_of(matrices).front()].size[kExpert];
  int64_t vectors = 0;
  for (const auto& [expert, count] : visits) {
    if (expert < 0 || expert >= experts || count < 1) {
      fail("expert {} was given {} tokens, but the experts are 0 to {}", expert, count,
           experts - 1);
    }
    vectors = checked_add(vectors, count);
  }
  check_files(matrices, visits);
  return vectors;
}

void ExpertStore::check_files(const Matrices& matrices, std::span<const Visits> visits) const {
  std::set<const Blob*> blobs;
  for (const size_t parameter : parameters_of(matrices)) {
    for (const Visits& visit : visits) {
      for (const Fragment& fragment : source_->fragments(parameter, visit.expert)) {
        blobs.insert(&fragment.values->blob());
        if (fragment.coded == nullptr) continue;
        for (const auto& plane : fragment.coded->planes) blobs.insert(&plane.chunk->blob());
      }
    }
  }
  for (const Blob* blob : blobs) {
    if (const auto* file = dynamic_cast<const MappedFile*>(blob)) file->check_unchanged();
  }
}

void ExpertStore::confirm(const Matrices& matrices, std::span<const Visits> visits) {
  reader_.settle();
  check_files(matrices, visits);
}

void ExpertStore::apply(const Matrices& matrices, std::span<const Visits> visits,
                        std::span<const float> in, std::span<float> out, Runner& runner) {
  const std::scoped_lock lock(turns_.mutex());
  const int64_t vectors = admit(matrices, visits);
  const std::vector<size_t> parameters = parameters_of(matrices);
  const int64_t ways = std::ssize(parameters);
  const int64_t rows = size(matrices).first;
  const int64_t columns = size(matrices).second;
  require_size(in.size(), checked_mul(vectors, columns));
  require_size(out.size(), checked_mul(vectors, ways * rows));

  std::vector<Operand> operands(visits.size());
  std::vector<int64_t> firsts;
  std::vector<Product> products;
  for (int64_t first = 0; const auto& [expert, count] : visits) {
    float* to = out.data() + first * rows;
    products.push_back({parameters.front(), &operands[firsts.size()], to, expert,
                        ways == 2 ? to + vectors * rows : nullptr, parameters.back(), false});
    firsts.push_back(std::exchange(first, first + count));
  }
  Team team(runner, threads_for(runner, std::ssize(visits) * ways * rows * columns));
  team.for_each(visits.size(), [&](size_t index, size_t) {
    operands[index].resize(visits[index].count, columns);
    for (int64_t line = 0; line < visits[index].count; ++line) {
      operands[index].set(line, in.data() + (firsts[index] + line) * columns);
    }
  });
  Projector(reader_, team).apply(products);
  confirm(matrices, visits);
}

void ExpertStore::apply_transposed(const Matrices& matrices, std::span<const Visits> visits,
                                   std::span<const float> in, std::span<float> out,
                                   Runner& runner) {
  const std::scoped_lock lock(turns_.mutex());
  const int64_t vectors = admit(matrices, visits);
  const std::vector<size_t> parameters = parameters_of(matrices);
  const int64_t ways = std::ssize(parameters);
  const int64_t rows = size(matrices).first;
  const int64_t columns = size(matrices).second;
  require_size(in.size(), checked_mul(vectors, ways * rows));
  require_size(out.size(), checked_mul(vectors, columns));

  // The ways are joined as the source joins them, so that one pass of a kernel turns both.
  const Storage& storage = source_->storage(parameters.front());
  const Form form{storage.interleaved, true};
  const DType dtype =
      exact_dtype(common_encoding(storage.encoding, source_->storage(parameters.back()).encoding));
  std::vector<int64_t> firsts = {0};
  for (const Visits& visit : visits) firsts.push_back(firsts.back() + visit.count);

  Team team(runner, threads_for(runner, std::ssize(visits) * ways * rows * columns));
  std::vector<Operand> operands(visits.size());
  team.for_each(visits.size(), [&](size_t index, size_t) {
    operands[index].resize(visits[index].count, ways * rows);
    std::vector<float> joined(static_cast<size_t>(ways * rows));
    for (int64_t line = 0; line < visits[index].count; ++line) {
      for (int64_t way = 0; way < ways; ++way) {
        const float* from = in.data() + (way * vectors + firsts[index] + line) * rows;
        for (int64_t row = 0; row < rows; ++row) {
          joined[form.interleaved ? row * ways + way : way * rows + row] = from[row];
        }
      }
      operands[index].set(line, joined.data());
    }
  });

  std::vector<Worker> workers = make_workers(static_cast<int>(team.size()), reader_);
  const int64_t bands = ceil_div(columns, kBandColumns);
  const int64_t line_bytes = ways * rows * size_of(dtype);
  team.for_each(visits.size() * bands, [&](int64_t task, size_t member) {
    const int64_t index = task / bands;
    const Range band = intersect({0, columns}, {task % bands * kBandColumns, kBandColumns});
    const Region block = {{{visits[index].expert, 1}, {0, rows}, band}};
    std::byte* turned = workers[member].buffer.reserve(kBandColumns * line_bytes);
    request_part(parameters, block, block, form, dtype, turned, workers[member]);
    multiply({plain_encoding(dtype), {{turned}, line_bytes}, {}, band.size, ways * rows},
             operands[index], out.data() + firsts[index] * columns + band.begin, columns);
  });
  confirm(matrices, visits);
}

void ExpertStore::decode(const Matrices& matrices, std::span<const int64_t> experts, Range rows,
                         Range columns, Form form, DType dtype, std::span<std::byte> out,
                         Runner& runner) {
  const std::scoped_lock lock(turns_.mutex());
  std::vector<Visits> visits;
  for (const int64_t expert : experts) visits.push_back({expert, 1});
  admit(matrices, visits);
  const auto [all_rows, all_columns] = size(matrices);
  const Box wanted{{rows.begin, columns.begin}, {rows.size, columns.size}};
  if (!wanted.lies_in({all_rows, all_columns}) || !is_weight_dtype(dtype)) {
    fail("an expert has no {} values at {}", name_of(dtype), to_string(wanted.origin));
  }
  const std::vector<size_t> parameters = parameters_of(matrices);
  const int64_t block_bytes = std::ssize(parameters) * volume(wanted.shape) * size_of(dtype);
  require_size(out.size(), checked_mul(std::ssize(experts), block_bytes));

  constexpr int64_t kPartRows = 512;
  const int64_t parts = ceil_div(rows.size, kPartRows);
  Team team(runner, threads_for(runner, std::ssize(out)));
  std::vector<Worker> workers = make_workers(static_cast<int>(team.size()), reader_);
  team.for_each(experts.size() * parts, [&](int64_t task, size_t member) {
    const Region block = {{{experts[task / parts], 1}, rows, columns}};
    Region part = block;
    part[kRow] = intersect(rows, {rows.begin + task % parts * kPartRows, kPartRows});
    request_part(parameters, block, part, form, dtype, out.data() + task / parts * block_bytes,
                 workers[member]);
  });
  confirm(matrices, visits);
}

}  // namespace reloom

#include "plan/peaks.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <vector>

#include "kernels/magnitude.h"
#include "layouts/resolver.h"
#include "source/gatherer.h"

namespace reloom {
namespace {

constexpr int64_t kBandValues = 128 * kKiB;

using Matrices = std::set<std::pair<size_t, int64_t>>;

// Those whose values decide the scale of this part of a tensor.
void add_matrices(const Model& model, const StoredTensor& stored, const Box& box, Matrices& all) {
  if (stored.codec->peak_of == Codec::Peak::kNone) return;
  for (const Piece& piece : stored.pieces_in(box)) {
    if (piece.parameter == Piece::kPadding) continue;
    const Range experts = piece.region[kExpert];
    for (const size_t parameter : stored.codec->peak_of == Codec::Peak::kFusedMatrices
                                      ? fused_with(model, piece.parameter)
                                      : std::vector{piece.parameter}) {
      for (int64_t expert = experts.begin; expert < experts.end(); ++expert) {
        all.emplace(parameter, expert);
      }
    }
  }
}

// In whole lines of the source.
float largest_in(const Source& source, size_t parameter, int64_t expert, Worker& worker) {
  const Storage& storage = source.storage(parameter);
  const Region whole = source.model()[parameter].whole();
  const Axis across = storage.transposed ? kColumn : kRow;
  const Axis along = storage.transposed ? kRow : kColumn;
  const int64_t lines = ceil_div(kBandValues, whole[along].size);
  Request request{.parameter = parameter, .region = whole, .dtype = exact_dtype(storage.encoding)};
  const int64_t line_bytes = whole[along].size * size_of(request.dtype);
  request.to = worker.buffer.reserve(lines * line_bytes);
  request.region[kExpert] = {expert, 1};
  request.strides[across] = whole[along].size;
  request.strides[along] = 1;
  float largest = 0;
  for (int64_t first = 0; first < whole[across].size; first += lines) {
    request.region[across] = intersect(whole[across], {first, lines});
    worker.gatherer.gather({&request, 1});
    const auto size = static_cast<size_t>(request.region[across].size * line_bytes);
    const float found = largest_magnitude({request.to, size}, request.dtype);
    if (!std::isfinite(found)) fail_unencodable(describe_matrix(source.model(), parameter, expert));
    largest = std::max(largest, found);
  }
  return largest;
}

}  // namespace

void Peaks::measure(CheckedReader& reader, std::span<const OutputTensor* const> tensors,
                    Runner& runner) {
  const Source& source = reader.source();
  Matrices needed;
  for (const OutputTensor* tensor : tensors) {
    if (!tensor->encodes) continue;
    add_matrices(source.model(), *tensor->stored, Box::whole(tensor->stored->shape), needed);
  }
  std::erase_if(needed, [&](const auto& matrix) { return largest_.contains(matrix); });
  if (needed.empty()) return;
  const std::vector matrices(needed.begin(), needed.end());
  std::vector<float> found(matrices.size());
  const int count = runner.workers_for(Gatherer::kScratch + kMiB);
  std::vector<Worker> workers = make_workers(count, reader);
  runner.for_each(matrices.size(), count, [&](size_t index, size_t worker) {
    found[index] =
        largest_in(source, matrices[index].first, matrices[index].second, workers[worker]);
  });
  reader.settle(&runner);
  for (size_t index = 0; index < matrices.size(); ++index) largest_[matrices[index]] = found[index];
}

float Peaks::of(const Model& model, const StoredTensor& stored, const Box& matrix) const {
  Matrices matrices;
  add_matrices(model, stored, matrix, matrices);
  float largest = 0;
  for (const auto& each : matrices) largest = std::max(largest, largest_.at(each));
  return largest;
}

std::string describe_matrix(const Model& model, size_t parameter, int64_t expert) {
  const std::string& name = model[parameter].name;
  return model[parameter].per_expert ? fmt::format("{}, expert {},", name, expert) : name;
}

}  // namespace reloom

#include "plan/peaks.h"

#include <algorithm>
#include <cmath>
#include <mutex>

#include "codecs/keeping.h"
#include "kernels/magnitude.h"
#include "plan/fusing.h"

namespace reloom {
namespace {

constexpr int64_t kSlabValues = 128 * kKiB;

// Each is whole lines of the source, and lacks only a place to go.
std::vector<Request> slabs_of(const Source& source, const StoredTensor& stored, int64_t matrix) {
  std::vector<Request> slabs;
  for (const Piece& piece : stored.pieces_in(matrix_box(stored.shape, matrix))) {
    if (piece.parameter == Piece::kPadding) continue;
    const Storage& storage = source.storage(piece.parameter);
    const Axis across = storage.transposed ? kColumn : kRow;
    const Axis along = storage.transposed ? kRow : kColumn;
    const Region& whole = piece.region;
    const int64_t lines = ceil_div(kSlabValues, whole[along].size);
    Request slab{piece.parameter, whole, nullptr, {}, exact_dtype(storage.encoding)};
    slab.strides[across] = whole[along].size;
    slab.strides[along] = 1;
    for (int64_t expert = whole[kExpert].begin; expert < whole[kExpert].end(); ++expert) {
      slab.region[kExpert] = {expert, 1};
      for (int64_t first = whole[across].begin; first < whole[across].end(); first += lines) {
        slab.region[across] = intersect(whole[across], {first, lines});
        slabs.push_back(slab);
      }
    }
  }
  return slabs;
}

float largest_in_slab(const Model& model, Request slab, Worker& worker) {
  const int64_t size = slab.region[kRow].size * slab.region[kColumn].size * size_of(slab.dtype);
  slab.to = worker.buffer.reserve(size);
  worker.gatherer.gather({&slab, 1});
  const float found = largest_magnitude({slab.to, static_cast<size_t>(size)}, slab.dtype);
  if (!std::isfinite(found)) {
    fail_unencodable(describe_matrix(model, slab.parameter, slab.region[kExpert].begin));
  }
  return found;
}

// A release's cells for the whole of one matrix, by plane. All are empty without a release.
using MatrixCells = std::array<std::vector<std::byte>, Window::kMostPlanes>;

MatrixCells released_scale(const OutputTensor& tensor, int64_t matrix) {
  MatrixCells cells;
  if (tensor.released == nullptr) return cells;
  for (size_t plane = 0; plane < tensor.released->planes.size(); ++plane) {
    const auto& [chunk, grid] = tensor.released->planes[plane];
    // The others that are integers hold the matrix's shape, which fused ones need not share.
    const bool is_scale = is_weight_dtype(chunk->dtype()) || size_of(chunk->dtype()) == 1;
    if (grid.block != kWholeMatrix || !is_scale) continue;
    cells[plane].resize(static_cast<size_t>(grid.cell_bytes));
    chunk->blob().read(chunk->payload().offset + grid.offset(matrix, 0, 0), cells[plane]);
  }
  return cells;
}

bool release_holds(const OutputTensor& tensor, MatrixCells& cells, float peak) {
  const Block size = matrix_size(tensor.stored->shape);
  Window window{size, {0, size.rows}, {0, size.columns}};
  for (size_t plane = 0; plane < tensor.released->planes.size(); ++plane) {
    const auto& [chunk, grid] = tensor.released->planes[plane];
    window.planes[plane] = {cells[plane].data(), 0, chunk->dtype(), grid.block.rows};
  }
  return holds_peak(*tensor.stored->codec, window, peak);
}

}  // namespace

Peaks::Peaks(const Source& source, std::span<const OutputTensor* const> tensors) : source_(source) {
  std::vector<const OutputTensor*> scaled;
  std::vector<const StoredTensor*> stored;
  for (const OutputTensor* tensor : tensors) {
    if (!tensor->encodes || tensor->is_by_product()) continue;
    const Codec::Peak peak_of = tensor->stored->codec->peak_of;
    // A release may share scales that need not be shared, and then goes on doing so.
    if (peak_of == Codec::Peak::kFusedMatrices ||
        (peak_of == Codec::Peak::kMatrix && tensor->released != nullptr)) {
      scaled.push_back(tensor);
      stored.push_back(tensor->stored);
    }
  }
  for (const std::vector<size_t>& group : fused_groups(stored)) {
    std::vector<const OutputTensor*>& members = groups_.emplace_back();
    for (const size_t index : group) {
      members.push_back(scaled[index]);
      group_of_[scaled[index]] = groups_.size() - 1;
    }
  }
}

std::optional<float> Peaks::of(const OutputTensor& tensor, int64_t matrix, Worker& worker) {
  if (tensor.stored->codec->peak_of == Codec::Peak::kNone) return std::nullopt;
  MatrixCells scale = released_scale(tensor, matrix);
  const auto group = group_of_.find(&tensor);
  const std::vector alone = {&tensor};
  float peak = 0;
  for (const OutputTensor* each : group == group_of_.end() ? alone : groups_[group->second]) {
    if (each == &tensor || released_scale(*each, matrix) == scale) {
      peak = std::max(peak, largest_in(*each, matrix, worker));
    }
  }
  if (tensor.released != nullptr && release_holds(tensor, scale, peak)) return std::nullopt;
  return peak;
}

void Peaks::give(const OutputTensor& tensor, int64_t matrix, float largest) {
  const std::scoped_lock lock(mutex_);
  progress_[{&tensor, matrix}] = {largest, true, 0, {}};
}

// Nobody waits: a thread that finds no slab left reads one that another has not finished.
float Peaks::largest_in(const OutputTensor& tensor, int64_t matrix, Worker& worker) {
  std::unique_lock lock(mutex_);
  Progress& progress = progress_[{&tensor, matrix}];
  if (progress.complete) return progress.largest;
  lock.unlock();
  const std::vector<Request> slabs = slabs_of(source_, *tensor.stored, matrix);
  lock.lock();
  while (progress.next < slabs.size() || !progress.unfinished.empty()) {
    if (progress.next < slabs.size()) progress.unfinished.push_back(progress.next++);
    const size_t slab = progress.unfinished.back();
    lock.unlock();
    const float found = largest_in_slab(source_.model(), slabs[slab], worker);
    lock.lock();
    progress.largest = std::max(progress.largest, found);
    std::erase(progress.unfinished, slab);
  }
  progress.complete = true;
  progress.unfinished = std::vector<size_t>();
  return progress.largest;
}

Box matrix_box(const Dims& shape, int64_t matrix) {
  Box box = Box::whole(shape);
  for (size_t axis = shape.size() - 2; axis-- > 0; matrix /= shape[axis]) {
    box.origin[axis] = matrix % shape[axis];
    box.shape[axis] = 1;
  }
  return box;
}

std::string describe_matrix(const Model& model, size_t parameter, int64_t expert) {
  const std::string& name = model[parameter].name;
  return model[parameter].per_expert ? fmt::format("{}, expert {},", name, expert) : name;
}

}  // namespace reloom

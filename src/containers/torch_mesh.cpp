#include "containers/torch_mesh.h"

#include <algorithm>
#include <span>
#include <utility>

#include "base/error.h"
#include "containers/torch_values.h"

namespace reloom {
namespace {

using pickle::Kind;
using pickle::Value;

constexpr size_t kMaxMeshAxes = 8;
constexpr int64_t kMaxMeshSize = 1 << 24;
constexpr int64_t kMaxStridedRuns = 64;

// One axis of the mesh, along which one axis of the tensor is cut.
struct MeshCut {
  size_t mesh_axis = 0;
  int64_t parts = 1;
  int64_t part = 0;
  int64_t split_factor = 1;
};

std::span<const Value> per_mesh_axis(const Value& list) {
  if (list.items().size() > kMaxMeshAxes) fail("its mesh has more than {} axes", kMaxMeshAxes);
  return list.items();
}

// An axis that was flattened from several has a tuple of their sizes.
int64_t mesh_axis_size(const Value& axis) {
  const Value sizes = axis.kind == Kind::kInstance ? required_field(axis, "shape") : axis;
  return sizes.kind == Kind::kInt ? sizes.integer : volume(sizes.as_dims());
}

// Older versions of torch keep a tensor of ranks, and newer ones a layout in one of two forms.
std::vector<int64_t> mesh_sizes(const Value& mesh) {
  const Value layout = find_field(mesh, "_layout");
  if (layout.kind == Kind::kNone) {
    const Value ranks = find_field(mesh, "_mesh");
    const Dims shape =
        torch_view(ranks.kind == Kind::kNone ? required_field(mesh, "mesh") : ranks).shape;
    return {shape.begin(), shape.end()};
  }
  Value axes = find_field(layout, "axes");
  if (axes.kind == Kind::kNone) axes = required_field(layout, "shape");
  if (axes.kind == Kind::kInt) return {axes.integer};
  std::vector<int64_t> sizes;
  sizes.reserve(per_mesh_axis(axes).size());
  for (const Value& axis : axes.items()) sizes.push_back(mesh_axis_size(axis));
  return sizes;
}

// As torch.chunk cuts: the last parts are short, or empty.
IndexRun chunk_of(IndexRun whole, int64_t parts, int64_t part) {
  const int64_t full = whole.size / parts + (whole.size % parts == 0 ? 0 : 1);
  const int64_t begin = std::min(checked_mul(full, part), whole.size);
  return {whole.begin + begin, std::min(full, whole.size - begin)};
}

// A split factor counts the parts that later axes of the mesh had cut before this one did, as when
// FSDP shards what tensor parallelism left. Gives the cuts in the order of making, or nothing.
std::vector<MeshCut> in_order_of_factors(std::span<const MeshCut> cuts) {
  std::vector<MeshCut> ordered;
  for (size_t index = cuts.size(); index-- > 0;) {
    auto place = ordered.begin();
    int64_t before = 1;
    for (; before != cuts[index].split_factor && place != ordered.end(); ++place) {
      before = checked_mul(before, place->parts);
    }
    if (before != cuts[index].split_factor) return {};
    ordered.insert(place, cuts[index]);
  }
  return ordered;
}

// Newer versions of torch may state the order instead, as pairs of a tensor's axis and the mesh's.
void follow_stated_order(const Value& spec, size_t axis, std::vector<MeshCut>& cuts) {
  const Value order = find_field(spec, "shard_order");
  if (order.kind == Kind::kNone) return;
  for (const Value& entry : per_mesh_axis(order)) {
    const std::span<const Value> pair = entry.as_instance().arguments.items();
    if (pair.size() != 2) fail("its shard_order is not made of pairs");
    if (pair[0].as_int() != static_cast<int64_t>(axis)) continue;
    const std::span<const Value> stated = per_mesh_axis(pair[1]);
    std::ranges::stable_sort(cuts, {}, [&](const MeshCut& cut) {
      return std::ranges::find(stated, static_cast<int64_t>(cut.mesh_axis), &Value::as_int) -
             stated.begin();
    });
  }
}

std::vector<IndexRun> runs_along(const Value& spec, size_t axis, int64_t size,
                                 std::vector<MeshCut> cuts) {
  IndexRun run{0, size};
  if (cuts.size() == 1 && cuts[0].split_factor > 1) {
    // Of a packed weight, such as gate and up, the rank has a part of each.
    const MeshCut& cut = cuts[0];
    if (cut.split_factor > kMaxStridedRuns)
      fail("it is packed from over {} parts", kMaxStridedRuns);
    std::vector<IndexRun> runs;
    runs.reserve(static_cast<size_t>(cut.split_factor));
    for (int64_t packed = 0; packed < cut.split_factor; ++packed) {
      runs.push_back(chunk_of(chunk_of(run, cut.split_factor, packed), cut.parts, cut.part));
    }
    return runs;
  }
  if (std::ranges::any_of(cuts, [](const MeshCut& cut) { return cut.split_factor > 1; })) {
    cuts = in_order_of_factors(cuts);
    if (cuts.empty()) {
      fail("its strided shards do not tell in which order it was cut; save a full state dict");
    }
  } else if (cuts.size() > 1) {
    follow_stated_order(spec, axis, cuts);
  }
  for (const MeshCut& cut : cuts) run = chunk_of(run, cut.parts, cut.part);
  return {run};
}

int64_t split_factor_of(const Value& placement) {
  if (torch_class(placement) == "Shard") return 1;
  if (torch_class(placement) != "_StridedShard" && torch_class(placement) != "StridedShard") {
    fail(
        "its placement is {}. Only Shard and Replicate hold finished values; redistribute it "
        "before saving",
        placement.describe());
  }
  const Value older = find_field(placement, "_split_factor");
  const int64_t factor =
      (older.kind == Kind::kNone ? required_field(placement, "split_factor") : older).as_int();
  if (factor < 1) fail("its split factor is {}", factor);
  return factor;
}

}  // namespace

std::optional<MeshShare> mesh_share(const Value& spec, const Dims& shape) {
  const Value mesh = required_field(spec, "mesh");
  const Value coordinate = find_field(mesh, "_coordinate_on_dim");
  if (coordinate.kind == Kind::kNone) return std::nullopt;
  const std::vector<int64_t> sizes = mesh_sizes(mesh);
  const std::span<const Value> placements = per_mesh_axis(required_field(spec, "placements"));
  if (placements.size() != sizes.size() || coordinate.items().size() != sizes.size()) {
    fail("its placements, its mesh and its place in that differ in their numbers of axes");
  }
  const auto axes = static_cast<int64_t>(shape.size());
  std::vector<std::vector<MeshCut>> cuts(shape.size());
  for (size_t index = 0; index < sizes.size(); ++index) {
    const int64_t part = coordinate.items()[index].as_int();
    if (part < 0 || part >= sizes[index] || sizes[index] > kMaxMeshSize) {
      fail("its rank is number {} along an axis of {} in the mesh", part, sizes[index]);
    }
    if (torch_class(placements[index]) == "Replicate") continue;
    const int64_t factor = split_factor_of(placements[index]);
    if (sizes[index] == 1) continue;
    const int64_t axis = required_field(placements[index], "dim").as_int();
    if (axis < -axes || axis >= axes) fail("it has no axis {} to be sharded along", axis);
    cuts[static_cast<size_t>((axis + axes) % axes)].push_back({index, sizes[index], part, factor});
  }
  MeshShare share;
  share.axes.reserve(shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    share.axes.push_back(runs_along(spec, axis, shape[axis], std::move(cuts[axis])));
  }
  if (std::ranges::count_if(share.axes, [](const auto& runs) { return runs.size() > 1; }) > 1) {
    fail("it is packed along two axes, which is not supported; save a full state dict");
  }
  if (const Value rank = find_field(mesh, "_rank"); rank.kind == Kind::kInt) {
    share.rank = rank.integer;
  }
  return share;
}

}  // namespace reloom

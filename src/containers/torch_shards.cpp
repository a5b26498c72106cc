#include "containers/torch_shards.h"

#include <span>
#include <utility>
#include <vector>

#include "base/error.h"
#include "containers/torch_mesh.h"
#include "containers/torch_types.h"

namespace reloom {
namespace {

using pickle::Value;

constexpr size_t kMaxLocalShards = 64;

// A subclass is pickled as (function, class, (class, dtype, shape, ...), state).
std::span<const Value> subclass_arguments(const Value& value) {
  const Value inner = unwrapped_tensor(value);
  if (!inner.is_instance("torch._tensor", "_rebuild_from_type_v2")) return {};
  const std::span<const Value> arguments = inner.instance->arguments.items();
  const bool distributed =
      arguments.size() == 4 && arguments[0].is_global(kTorchUtils, "_rebuild_wrapper_subclass") &&
      (torch_class(arguments[1]) == "DTensor" || torch_class(arguments[1]) == "ShardedTensor");
  return distributed ? arguments : std::span<const Value>();
}

ContainerTensor local_tensor(const TorchFile& file, const Value& value, DType dtype) {
  ContainerTensor local = file.tensor(value);
  if (local.dtype != dtype) {
    fail("it is {}, but its shard is {}", name_of(dtype), name_of(local.dtype));
  }
  return local;
}

// One chunk for each run of the axis that has several.
void add_runs(const MeshShare& share, const Chunk& local, ContainerTensor& whole) {
  Chunk chunk = local;
  size_t packed = 0;
  for (size_t axis = 0; axis < share.axes.size(); ++axis) {
    chunk.box.origin[axis] = share.axes[axis].front().begin;
    if (share.axes[axis].size() > 1) packed = axis;
  }
  if (share.axes.empty() || share.axes[packed].size() == 1) {
    whole.chunks.push_back(std::move(chunk));
    return;
  }
  const Dims strides = local.strides.empty() ? row_major_strides(local.box.shape) : local.strides;
  int64_t before = 0;
  for (const IndexRun& run : share.axes[packed]) {
    if (run.size == 0) continue;
    chunk.box.origin[packed] = run.begin;
    chunk.box.shape[packed] = run.size;
    chunk.offset = local.offset + before * strides[packed] * size_of(whole.dtype);
    chunk.length = byte_extent(whole.dtype, chunk.box.shape, strides);
    chunk.strides = strides == row_major_strides(chunk.box.shape) ? Dims() : strides;
    whole.chunks.push_back(chunk);
    before += run.size;
  }
}

void read_dtensor(const TorchFile& file, const Value& state, TorchShard& shard) {
  ContainerTensor& whole = shard.tensor;
  const std::optional<MeshShare> share = mesh_share(required_field(state, "_spec"), whole.shape);
  if (!share) return;
  shard.rank = share->rank;
  const ContainerTensor local =
      local_tensor(file, required_field(state, "_local_tensor"), whole.dtype);
  Dims expected;
  for (const std::vector<IndexRun>& runs : share->axes) {
    expected.push_back(0);
    for (const IndexRun& run : runs) expected.back() += run.size;
  }
  // An empty shard may have any shape.
  if (volume(expected) == 0 && volume(local.shape) == 0) return;
  if (local.shape != expected) {
    fail("its shard has the shape {}, but its placements give this rank {} of {}",
         to_string(local.shape), to_string(expected), to_string(whole.shape));
  }
  add_runs(*share, local.chunks.front(), whole);
}

// Its state is a tuple: this rank's shards, all ranks' boxes, the process group, and more.
void read_sharded_tensor(const TorchFile& file, const Value& state, TorchShard& shard) {
  ContainerTensor& whole = shard.tensor;
  const std::span<const Value> parts = state.items();
  if (parts.size() < 3) fail("the ShardedTensor's description is incomplete");
  shard.rank = required_field(parts[2], "global_rank").as_int();
  if (parts[0].items().size() > kMaxLocalShards) {
    fail("one rank holds more than {} shards of it", kMaxLocalShards);
  }
  for (const Value& piece : parts[0].items()) {
    ContainerTensor local = local_tensor(file, required_field(piece, "tensor"), whole.dtype);
    const Value place = required_field(piece, "metadata");
    const Box box{required_field(place, "shard_offsets").as_dims(),
                  required_field(place, "shard_sizes").as_dims()};
    if (volume(box.shape) == 0 && volume(local.shape) == 0) continue;
    if (box.shape != local.shape || !box.lies_in(whole.shape)) {
      fail("its shard has the shape {}, but is said to be {} at {} in {}", to_string(local.shape),
           to_string(box.shape), to_string(box.origin), to_string(whole.shape));
    }
    local.chunks.front().box = box;
    whole.chunks.push_back(std::move(local.chunks.front()));
  }
}

}  // namespace

bool is_distributed_tensor(const Value& value) { return !subclass_arguments(value).empty(); }

TorchShard torch_shard(const TorchFile& file, const Value& value) {
  const std::span<const Value> arguments = subclass_arguments(value);
  if (arguments.empty()) return {file.tensor(value), std::nullopt};
  const std::span<const Value> wrapper = arguments[2].items();
  if (wrapper.size() < 3) fail("the tensor's description is incomplete");
  TorchShard shard{{torch_dtype(wrapper[1]), wrapper[2].as_dims(), {}}, std::nullopt};
  checked_mul(volume(shard.tensor.shape), size_of(shard.tensor.dtype));
  if (torch_class(arguments[1]) == "DTensor") {
    read_dtensor(file, arguments[3], shard);
  } else {
    read_sharded_tensor(file, arguments[3], shard);
  }
  return shard;
}

}  // namespace reloom

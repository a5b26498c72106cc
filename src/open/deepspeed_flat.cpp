#include "open/deepspeed_flat.h"

#include <algorithm>
#include <memory>
#include <string_view>
#include <utility>

#include "base/checked.h"
#include "base/error.h"

namespace reloom::deepspeed {
namespace {

constexpr std::string_view kOtherRun = "The files are of different runs, or damaged";

int64_t bytes_of(const NamedShape& tensor, DType dtype) {
  return checked_mul(volume(tensor.shape), size_of(dtype));
}

void add_tensor(const NamedShape& tensor, DType dtype, const BlobPtr& blob, int64_t offset,
                Container& container) {
  const Chunk chunk{Box::whole(tensor.shape), blob, offset, bytes_of(tensor, dtype)};
  if (!container.emplace(tensor.name, ContainerTensor{dtype, tensor.shape, {chunk}}).second) {
    fail("tensor {} is listed twice", tensor.name);
  }
}

StripedBlob::Stripes take_stripes(Partitions& partitions) {
  return std::make_shared<const std::vector<Stripe>>(std::move(partitions.stripes));
}

void check_group_count(const Groups& groups, size_t count) {
  if (groups.size() == count) return;
  fail("the model's file names {} groups of tensors, but the optimizer's have {}. {}",
       groups.size(), count, kOtherRun);
}

// Each rank's share is a multiple of two values. Most versions leave the padding out of the files.
BlobPtr joined_group(Partitions& partitions, int64_t bytes) {
  const int64_t unit = 2 * size_of(partitions.dtype);
  const int64_t width = ceil_div(ceil_div(bytes, unit), std::ssize(partitions.stripes)) * unit;
  int64_t left = bytes;
  for (const Stripe& stripe : partitions.stripes) {
    const int64_t share = std::min(left, width);
    if (stripe.length < share || stripe.length > width) {
      fail("{} holds {} values of a group, but the model's file implies {}. {}",
           stripe.blob->name(), stripe.length / size_of(partitions.dtype),
           share / size_of(partitions.dtype), kOtherRun);
    }
    left -= share;
  }
  return std::make_shared<StripedBlob>(take_stripes(partitions), 0, width, bytes);
}

}  // namespace

void Partitions::add(const ContainerTensor& flat) {
  const Chunk& chunk = flat.chunks.front();
  if (stripes.empty()) dtype = flat.dtype;
  if (flat.dtype != dtype) {
    fail("{} holds {} where {} holds {}. {}", chunk.blob->name(), name_of(flat.dtype),
         stripes.front().blob->name(), name_of(dtype), kOtherRun);
  }
  if (!chunk.strides.empty()) fail("{} holds a piece that is not flat", chunk.blob->name());
  stripes.push_back({chunk.blob, chunk.offset, chunk.length, chunk.checksum});
}

Container cut_joined_groups(const Groups& groups, std::vector<Partitions> partitions,
                            std::span<const std::vector<int64_t>> paddings) {
  check_group_count(groups, partitions.size());
  if (!paddings.empty()) check_group_count(groups, paddings.size());
  Container container;
  for (size_t group = 0; group < groups.size(); ++group) {
    const std::vector<NamedShape>& tensors = groups[group];
    if (!paddings.empty() && paddings[group].size() != tensors.size()) {
      fail("the model's file names {} tensors in a group, but the optimizer's have {}. {}",
           tensors.size(), paddings[group].size(), kOtherRun);
    }
    const DType dtype = partitions[group].dtype;
    std::vector<int64_t> starts(tensors.size() + 1);
    for (size_t index = 0; index < tensors.size(); ++index) {
      const int64_t padding = paddings.empty() ? 0 : paddings[group][index];
      const int64_t end = checked_add(starts[index], bytes_of(tensors[index], dtype));
      starts[index + 1] = checked_add(end, checked_mul(padding, size_of(dtype)));
    }
    const BlobPtr blob = joined_group(partitions[group], starts.back());
    for (size_t index = 0; index < tensors.size(); ++index) {
      add_tensor(tensors[index], dtype, blob, starts[index], container);
    }
  }
  return container;
}

Container cut_striped_groups(const Groups& groups, std::vector<Partitions> partitions) {
  check_group_count(groups, partitions.size());
  Container container;
  for (size_t group = 0; group < groups.size(); ++group) {
    const DType dtype = partitions[group].dtype;
    const StripedBlob::Stripes stripes = take_stripes(partitions[group]);
    const auto width_of = [&](const NamedShape& tensor) {
      return checked_mul(ceil_div(volume(tensor.shape), std::ssize(*stripes)), size_of(dtype));
    };
    int64_t length = 0;
    for (const NamedShape& tensor : groups[group]) length = checked_add(length, width_of(tensor));
    for (const Stripe& stripe : *stripes) {
      if (stripe.length == length) continue;
      fail("{} holds {} values of the group with {}, but the model's file implies {}. {}",
           stripe.blob->name(), stripe.length / size_of(dtype),
           groups[group].empty() ? "no tensors" : groups[group].front().name,
           length / size_of(dtype), kOtherRun);
    }
    int64_t skip = 0;
    for (const NamedShape& tensor : groups[group]) {
      const int64_t width = width_of(tensor);
      add_tensor(tensor, dtype,
                 std::make_shared<StripedBlob>(stripes, skip, width, bytes_of(tensor, dtype)), 0,
                 container);
      skip += width;
    }
  }
  return container;
}

}  // namespace reloom::deepspeed

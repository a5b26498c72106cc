#include "containers/torch_ranks.h"

#include <algorithm>
#include <cstddef>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/runner.h"
#include "base/team.h"
#include "containers/torch_shards.h"

namespace reloom {
namespace {

constexpr size_t kMostShards = size_t{1} << 24;

[[noreturn]] void fail_other_save(const std::string& name, const Blob& first, const Blob& other,
                                  std::string_view difference) {
  fail("tensor {} {} {} and {}; the ranks' files are of different saves", name, difference,
       first.name(), other.name());
}

void join_rank(Container& all, Container parts, const Blob& first, const Blob& file) {
  auto whole = all.begin();
  auto part = parts.begin();
  for (; whole != all.end() && part != parts.end() && whole->first == part->first;
       ++whole, ++part) {
    ContainerTensor& tensor = whole->second;
    if (tensor.dtype != part->second.dtype || tensor.shape != part->second.shape) {
      fail_other_save(
          whole->first, first, file,
          fmt::format("is {} {} and {} {} in", name_of(tensor.dtype), to_string(tensor.shape),
                      name_of(part->second.dtype), to_string(part->second.shape)));
    }
    for (Chunk& chunk : part->second.chunks) tensor.chunks.push_back(std::move(chunk));
  }
  if (whole == all.end() && part == parts.end()) return;
  const bool lacks = part == parts.end() || (whole != all.end() && whole->first < part->first);
  fail_other_save((lacks ? whole : part)->first, first, file, "is in only one of");
}

bool have_same_bytes(const Chunk& a, const Chunk& b) {
  for (int64_t done = 0; done < a.length; done += kMiB) {
    const int64_t size = std::min(kMiB, a.length - done);
    if (a.blob->read_string(a.offset + done, size) != b.blob->read_string(b.offset + done, size)) {
      return false;
    }
  }
  return true;
}

// Whether `copy` may be dropped. The CRCs that torch recorded spare reading it. One that they say
// nothing of stays, and is compared when the weights are read.
bool is_known_replica(const std::string& name, const Chunk& first, const Chunk& copy) {
  if (!first.checksum || !copy.checksum) return false;
  const auto place = [](const Chunk& chunk, const Checksum& storage) {
    return std::tuple(storage.crc, storage.length, chunk.offset - storage.offset, chunk.strides);
  };
  if (place(first, *first.checksum) == place(copy, *copy.checksum)) return true;
  if (!first.strides.empty() || !copy.strides.empty()) return false;
  // The storages may differ in their padding alone.
  if (have_same_bytes(first, copy)) return true;
  fail(
      "{} and {} should hold the same part of tensor {}, but their values differ. They are of "
      "different steps, or the ranks had drifted apart",
      first.blob->name(), copy.blob->name(), name);
}

void settle_replicas(const std::string& name, ContainerTensor& tensor) {
  const auto by_box = [](const Chunk& a, const Chunk& b) {
    return a.box.origin == b.box.origin ? a.box.shape < b.box.shape : a.box.origin < b.box.origin;
  };
  if (!std::ranges::is_sorted(tensor.chunks, by_box))
    std::ranges::stable_sort(tensor.chunks, by_box);
  std::vector<Chunk> kept;
  kept.reserve(tensor.chunks.size());
  size_t first = 0;  // Of the chunks with the latest box.
  int64_t held = 0;
  for (Chunk& chunk : tensor.chunks) {
    if (kept.empty() || kept[first].box != chunk.box) {
      first = kept.size();
      held = checked_add(held, volume(chunk.box.shape));
    } else if (is_known_replica(name, kept[first], chunk)) {
      continue;
    }
    kept.push_back(std::move(chunk));
  }
  kept.shrink_to_fit();
  tensor.chunks = std::move(kept);
  if (held == volume(tensor.shape)) return;
  fail(
      "the ranks' shards of tensor {} hold {} values, but it has {}. One rank's file is a copy of "
      "another's, or is of another save",
      name, held, volume(tensor.shape));
}

}  // namespace

Container read_torch_rank(const BlobPtr& blob, int64_t rank) {
  return in_context(blob->name(), [&] {
    const TorchFile file(blob);
    const std::vector<DictEntry> entries = dict_entries(file.root());
    check_tensor_count(entries.size());
    Container parts;
    for (const DictEntry& entry : entries) {
      std::string name = tensor_name(entry.key);
      if (is_extra_state(name)) continue;
      TorchShard shard =
          in_context("tensor " + name, [&] { return torch_shard(file, entry.value); });
      if (shard.rank && *shard.rank != rank) {
        fail("rank {} saved it, so it is a copy or was renamed; the file of rank {} is needed here",
             *shard.rank, rank);
      }
      parts.insert_or_assign(std::move(name), std::move(shard.tensor));
    }
    return parts;
  });
}

Container read_torch_ranks(int64_t count, const std::function<BlobPtr(int64_t rank)>& open) {
  // Each thread holds one parsed pickle, and a batch's files all stay open.
  constexpr int64_t kBatch = 16;
  constexpr int kMostThreads = 4;
  Runner runner({});
  Team team(runner, count > kBatch ? std::min(runner.threads(), kMostThreads) : 1);
  Container all;
  BlobPtr first;
  size_t shards = 0;
  for (int64_t start = 0; start < count; start += kBatch) {
    std::vector<BlobPtr> blobs(static_cast<size_t>(std::min(kBatch, count - start)));
    const auto rank_of = [&](size_t index) { return start + static_cast<int64_t>(index); };
    for (size_t index = 0; index < blobs.size(); ++index) blobs[index] = open(rank_of(index));
    std::vector<Container> parts(blobs.size());
    team.for_each(blobs.size(), [&](size_t index, size_t /*member*/) {
      parts[index] = read_torch_rank(blobs[index], rank_of(index));
    });
    for (size_t index = 0; index < blobs.size(); ++index) {
      for (const auto& [name, part] : parts[index]) shards += part.chunks.size();
      if (shards > kMostShards)
        fail("the ranks hold more shards than the limit of {}", kMostShards);
      if (first) {
        join_rank(all, std::move(parts[index]), *first, *blobs[index]);
      } else {
        first = blobs[index];
        all = std::move(parts[index]);
      }
    }
  }
  for (auto& [name, tensor] : all) settle_replicas(name, tensor);
  return all;
}

}  // namespace reloom

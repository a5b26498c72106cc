#include "save/changed_elements.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <utility>

#include "base/buffer.h"
#include "base/crc32.h"
#include "kernels/deltas.h"

namespace reloom {
namespace {

constexpr int64_t kBatch = 64 * kKiB;  // Elements, of up to 8 bytes with an index of as many.

struct StretchCrcs {
  size_t tensor = 0;
  int64_t offset = 0;
  int64_t size = 0;
  std::uint32_t before = 0;
  std::uint32_t after = 0;
};

// What one thread has found.
struct Finder {
  void add(const ServedPair::Stretch& stretch, const SafetensorsEntry& tensor, const File* spool,
           std::atomic<int64_t>& spooled);

  std::vector<ChangedElements::Batch> batches;
  std::vector<StretchCrcs> crcs;
  Buffer room;
};

void Finder::add(const ServedPair::Stretch& stretch, const SafetensorsEntry& tensor,
                 const File* spool, std::atomic<int64_t>& spooled) {
  const auto width = static_cast<size_t>(size_of(tensor.dtype));
  const auto index_width = static_cast<size_t>(size_of(index_dtype(tensor)));
  std::byte* const indices = room.reserve(16 * kBatch);
  std::byte* const values = indices + 8 * kBatch;
  size_t count = 0;
  const auto end_batch = [&] {
    if (count == 0) return;
    const size_t size = count * (index_width + width);
    ChangedElements::Batch batch{stretch.tensor, 0, static_cast<int64_t>(count),
                                 spooled.fetch_add(static_cast<int64_t>(size))};
    std::memcpy(&batch.first, indices, index_width);
    std::memmove(indices + count * index_width, values, count * width);
    if (spool != nullptr) spool->write(batch.spooled_at, {indices, size});
    batches.push_back(batch);
    count = 0;
  };
  std::array<std::uint16_t, kMostCompared + kSpareOffsets> offsets;
  for (size_t start = 0; start < stretch.after.size(); start += kMostCompared) {
    const size_t found = find_differences(&stretch.before[start], &stretch.after[start],
                                          std::min(kMostCompared, stretch.after.size() - start),
                                          width, offsets.data());
    if (count + found > kBatch) end_batch();
    for (size_t i = 0; i < found; ++i, ++count) {
      const size_t at = start + offsets[i];
      const std::uint64_t index = (stretch.offset + at) / width;
      // The next index overwrites what is too much.
      std::memcpy(indices + count * index_width, &index, sizeof index);
      std::memcpy(values + count * width, &stretch.after[at], width);
    }
  }
  end_batch();
  crcs.push_back({stretch.tensor, stretch.offset, std::ssize(stretch.after), crc32(stretch.before),
                  crc32(stretch.after)});
}

}  // namespace

DType index_dtype(const SafetensorsEntry& tensor) {
  const int64_t elements = tensor.bytes() / size_of(tensor.dtype);
  return elements > int64_t{1} << 31 ? DType::kI64 : DType::kI32;
}

ChangedElements find_changed_elements(const ServedPair& pair, const File* spool, Runner& runner) {
  const std::vector<SafetensorsEntry>& tensors = pair.tensors();
  std::vector<Finder> finders(static_cast<size_t>(runner.threads()));
  std::atomic<int64_t> spooled = 0;
  pair.read(runner, 16 * kBatch, [&](const ServedPair::Stretch& stretch, size_t worker) {
    finders[worker].add(stretch, tensors[stretch.tensor], spool, spooled);
  });

  ChangedElements found;
  std::vector<StretchCrcs> crcs;
  for (const Finder& finder : finders) {
    found.batches.insert(found.batches.end(), finder.batches.begin(), finder.batches.end());
    crcs.insert(crcs.end(), finder.crcs.begin(), finder.crcs.end());
  }
  std::ranges::sort(found.batches, {},
                    [](const auto& batch) { return std::pair(batch.tensor, batch.first); });
  found.counts.resize(tensors.size());
  for (const auto& batch : found.batches) found.counts[batch.tensor] += batch.count;

  std::ranges::sort(crcs, {}, [](const auto& part) { return std::pair(part.tensor, part.offset); });
  auto part = crcs.begin();
  for (size_t index = 0; index < tensors.size(); ++index) {
    const SafetensorsEntry& tensor = tensors[index];
    const std::string label = fmt::format("{} {}\n", tensor.name, name_of(tensor.dtype));
    for (std::uint32_t* crc : {&found.crc_before, &found.crc_after}) {
      *crc = crc32_join(*crc, crc32(std::as_bytes(std::span(label))), std::ssize(label));
    }
    int64_t end = 0;
    for (; part != crcs.end() && part->tensor == index && part->offset == end; ++part) {
      found.crc_before = crc32_join(found.crc_before, part->before, part->size);
      found.crc_after = crc32_join(found.crc_after, part->after, part->size);
      end += part->size;
    }
    if (end != tensor.bytes()) {
      fail("internal error: not all of tensor {} was compared", tensor.name);
    }
  }
  return found;
}

}  // namespace reloom

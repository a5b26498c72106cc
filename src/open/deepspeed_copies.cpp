#include "open/deepspeed_copies.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <map>
#include <set>
#include <span>
#include <tuple>
#include <utility>

#include "base/checked.h"
#include "base/crc32.h"
#include "base/error.h"
#include "containers/striped_blob.h"
#include "kernels/kernels.h"
#include "tensor/piece.h"

namespace reloom::deepspeed {
namespace {

constexpr int64_t kSampleValues = 512;

// Values as they lie in a blob.
struct Stretch {
  BlobPtr blob;
  int64_t offset = 0;
  int64_t count = 0;
  DType dtype = DType::kF32;
};

Stretch stretch_of(const ContainerTensor& tensor) {
  const Chunk& chunk = tensor.chunks.front();
  return {chunk.blob, chunk.offset, chunk.length / size_of(tensor.dtype), tensor.dtype};
}

// The first, middle and last values.
std::vector<Range> samples_in(Range values) {
  if (values.size <= 3 * kSampleValues) return {values};
  return {{values.begin, kSampleValues},
          {values.begin + (values.size - kSampleValues) / 2, kSampleValues},
          {values.end() - kSampleValues, kSampleValues}};
}

std::string converted_values(const std::string& bytes, DType from, DType to) {
  const int64_t count = std::ssize(bytes) / size_of(from);
  std::string result(static_cast<size_t>(count * size_of(to)), '\0');
  const SourceLines in{
      plain_encoding(from), {{std::as_bytes(std::span(bytes)).data()}}, {}, 1, count};
  std::ignore = convert_lines(in, to, {{std::as_writable_bytes(std::span(result)).data()}});
  return result;
}

// Samples of those values as `dtype` holds them. All NaNs are one, since casts keep no payload.
std::string rounded_samples(const Stretch& stretch, Range values, DType dtype) {
  const int64_t size = size_of(stretch.dtype);
  std::string bytes;
  for (const Range& sample : samples_in(values)) {
    bytes += stretch.blob->read_string(stretch.offset + sample.begin * size, sample.size * size);
  }
  bytes = converted_values(converted_values(bytes, stretch.dtype, dtype), dtype, DType::kF32);
  std::vector<float> floats(bytes.size() / sizeof(float));
  std::ranges::copy(bytes, reinterpret_cast<char*>(floats.data()));
  std::ranges::replace_if(
      floats, [](float value) { return std::isnan(value); }, NAN);
  return {reinterpret_cast<const char*>(floats.data()), bytes.size()};
}

void check_copy(const std::string& name, const ContainerTensor& master,
                const ContainerTensor& copy) {
  const Stretch wide = stretch_of(master);
  const auto& group = dynamic_cast<const StripedBlob&>(*wide.blob);
  const int64_t size = size_of(master.dtype);
  for (int64_t at = 0; at < wide.count;) {
    const int64_t offset = wide.offset + at * size;
    const Range on_rank{at, std::min(wide.count - at, group.left_in_stripe(offset) / size)};
    if (rounded_samples(wide, on_rank, copy.dtype) !=
        rounded_samples(stretch_of(copy), on_rank, copy.dtype)) {
      fail(
          "tensor {} in {} does not round to its copy in {}. The files are of different steps or "
          "runs, or damaged, or the model was changed after the optimizer's last step. To take the "
          "rounded copies, move all *_optim_states.pt away",
          name, group.stripe_at(offset).blob->name(), copy.chunks.front().blob->name());
    }
    at = on_rank.end();
  }
}

// A copy that a master may belong to: one tensor, or the storage that a flat group's are views of.
struct Candidate {
  Stretch stretch;
  std::vector<const Container::value_type*> tensors;
};

std::vector<Candidate> candidates_in(const ModelStates& states) {
  std::map<int64_t, Candidate> by_offset;
  for (const auto& entry : states.module) {
    const ContainerTensor& tensor = entry.second;
    Stretch stretch = stretch_of(tensor);
    if (!is_weight_dtype(tensor.dtype) || stretch.count == 0) continue;
    if (const auto& storage = tensor.chunks.front().checksum; storage && states.masters_are_flat) {
      stretch.offset = storage->offset;
      stretch.count = storage->length / size_of(tensor.dtype);
    }
    Candidate& found = by_offset.try_emplace(stretch.offset, Candidate{stretch, {}}).first->second;
    if (found.stretch.count == stretch.count && found.stretch.dtype == stretch.dtype) {
      found.tensors.push_back(&entry);
    }
  }
  std::vector<Candidate> candidates;
  candidates.reserve(by_offset.size());
  for (auto& [offset, candidate] : by_offset) candidates.push_back(std::move(candidate));
  return candidates;
}

// Only a CRC of the samples is kept, so that memory does not grow with them.
using Likeness = std::tuple<DType, int64_t, std::uint32_t>;

Likeness likeness_of(const Stretch& stretch, DType dtype) {
  const std::string samples = rounded_samples(stretch, {0, stretch.count}, dtype);
  return {dtype, stretch.count, crc32(std::as_bytes(std::span(samples)))};
}

// Of a master that lies in its blob as the candidate does in its own.
void add_paired(const ContainerTensor& master, const Candidate& candidate, Container& paired) {
  for (const auto* entry : candidate.tensors) {
    const auto& [name, copy] = *entry;
    const Chunk& narrow = copy.chunks.front();
    const auto widened = [&](int64_t bytes) {
      return bytes / size_of(candidate.stretch.dtype) * size_of(master.dtype);
    };
    Chunk chunk = master.chunks.front();
    chunk.box = narrow.box;
    chunk.strides = narrow.strides;
    chunk.offset += widened(narrow.offset - candidate.stretch.offset);
    chunk.length = widened(narrow.length);
    paired[name] = {master.dtype, copy.shape, {chunk}};
  }
}

}  // namespace

void check_rounded_copies(const Container& masters, const Container& module) {
  for (const auto& [name, master] : masters) {
    const auto found = module.find(name);
    if (found == module.end()) continue;
    const ContainerTensor& copy = found->second;
    if (copy.shape != master.shape) {
      fail("tensor {} has the shape {} in the state dict, but {} in param_shapes", name,
           to_string(copy.shape), to_string(master.shape));
    }
    if (is_weight_dtype(master.dtype) && is_weight_dtype(copy.dtype) &&
        copy.chunks.front().strides.empty()) {
      check_copy(name, master, copy);
    }
  }
}

void check_exported_copy(const Container& masters, const Container& exported) {
  const auto is_plain = [](const ContainerTensor& tensor) {
    return is_weight_dtype(tensor.dtype) && tensor.chunks.size() == 1 &&
           tensor.chunks.front().strides.empty();
  };
  for (const auto& [name, copy] : exported) {
    const auto master = masters.find(name);
    // transformers transposes some stacks of experts as it saves them.
    if (master == masters.end() || master->second.shape != copy.shape || copy.shape.size() > 2 ||
        !is_plain(copy) || !is_plain(master->second)) {
      continue;
    }
    const Range all{0, volume(copy.shape)};
    if (rounded_samples(stretch_of(master->second), all, copy.dtype) !=
        rounded_samples(stretch_of(copy), all, copy.dtype)) {
      fail(
          "the master weights of {} do not round to those in {}, so one of the two is stale. For "
          "the masters, give their folder",
          name, copy.chunks.front().blob->name());
    }
  }
}

Container pair_masters(const ModelStates& states, size_t& unpaired) {
  unpaired = states.masters.size();
  if (states.masters.empty()) return {};
  struct Alike {
    std::vector<const Candidate*> copies;
    std::vector<const ContainerTensor*> masters;
  };
  const std::vector<Candidate> candidates = candidates_in(states);
  std::map<Likeness, Alike> classes;
  std::set<DType> dtypes;
  for (const Candidate& candidate : candidates) {
    dtypes.insert(candidate.stretch.dtype);
    classes[likeness_of(candidate.stretch, candidate.stretch.dtype)].copies.push_back(&candidate);
  }
  for (const ContainerTensor& master : states.masters) {
    if (!is_weight_dtype(master.dtype) || volume(master.shape) == 0) continue;
    std::vector<Alike*> matches;
    for (const DType dtype : dtypes) {
      const auto found = classes.find(likeness_of(stretch_of(master), dtype));
      if (found != classes.end()) matches.push_back(&found->second);
    }
    if (matches.size() == 1) matches.front()->masters.push_back(&master);
  }
  Container paired;
  for (const auto& [likeness, alike] : classes) {
    if (alike.copies.size() != 1 || alike.masters.size() != 1) continue;
    add_paired(*alike.masters.front(), *alike.copies.front(), paired);
    --unpaired;
  }
  return paired;
}

}  // namespace reloom::deepspeed

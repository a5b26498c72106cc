#include "source/joined_blob.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>

#include "base/buffer.h"
#include "source/checked_reader.h"
#include "source/rectangles.h"
#include "tensor/tiling.h"

namespace reloom {
namespace {

// With axes put in front, to make a matrix of it at least.
Dims as_matrix(const Dims& dims, int64_t filler) {
  Dims longer;
  while (longer.size() + dims.size() < 2) longer.push_back(filler);
  for (const int64_t each : dims) longer.push_back(each);
  return longer;
}

class JoinedBlob final : public DerivedBlob {
 public:
  JoinedBlob(const ContainerTensor& tensor, std::vector<const SourceChunk*> parts)
      : DerivedBlob(parts.front()->blob().name(),
                    checked_mul(volume(tensor.shape), size_of(tensor.dtype))),
        shape_(as_matrix(tensor.shape, 1)),
        each_(size_of(tensor.dtype)),
        parts_(std::move(parts)) {}

  void read_through(CheckedReader* reader, int64_t offset,
                    std::span<std::byte> out) const override {
    const int64_t first = offset / each_;
    const Range elements{first, ceil_div(offset + std::ssize(out), each_) - first};
    Buffer whole;
    Buffer run;
    std::byte* const start = whole.reserve(elements.size * each_);
    std::byte* to = start;
    for (const Rectangle& wanted : rectangles_of(matrix_size(shape_), elements)) {
      for (const SourceChunk* part : parts_) read_part(reader, *part, wanted, to, run);
      to += wanted.rows.size * wanted.columns.size * each_;
    }
    std::copy_n(start + offset % each_, out.size(), out.data());
  }

 private:
  void read_part(CheckedReader* reader, const SourceChunk& part, const Rectangle& wanted,
                 std::byte* to, Buffer& run) const {
    const size_t last = shape_.size() - 1;
    const Dims origin = as_matrix(part.box().origin, 0);
    const Dims size = as_matrix(part.box().shape, 1);
    std::array<Range, Dims::kMaxRank> ranges{};
    ranges[last] = wanted.columns;
    ranges[last - 1] = wanted.rows;
    int64_t matrix = wanted.matrix;
    for (size_t axis = last - 1; axis-- > 0; matrix /= shape_[axis]) {
      ranges[axis] = {matrix % shape_[axis], 1};
    }
    for (size_t axis = 0; axis <= last; ++axis) {
      ranges[axis] = intersect(ranges[axis], {origin[axis], size[axis]});
      if (ranges[axis].size <= 0) return;
    }
    const Payload& payload = part.payload();
    const Dims strides = as_matrix(payload.strides, 0);
    int64_t from = payload.offset;
    for (size_t axis = 0; axis <= last; ++axis) {
      from += (ranges[axis].begin - origin[axis]) * strides[axis] * each_;
    }
    to += ((ranges[last - 1].begin - wanted.rows.begin) * wanted.columns.size + ranges[last].begin -
           wanted.columns.begin) *
          each_;
    // Runs follow the axis that is closest to contiguous in the chunk.
    const bool down = ranges[last - 1].size > 1 && strides[last - 1] < strides[last];
    const size_t along = down ? last - 1 : last;
    const size_t across = down ? last : last - 1;
    const int64_t to_step = (down ? wanted.columns.size : 1) * each_;
    const int64_t to_line = (down ? 1 : wanted.columns.size) * each_;
    const int64_t step = strides[along] * each_;
    const int64_t most = std::max<int64_t>(64 * kKiB / std::max(step, each_), 1);
    for (int64_t line = 0; line < ranges[across].size; ++line) {
      for (int64_t done = 0; done < ranges[along].size; done += most) {
        const int64_t count = std::min(most, ranges[along].size - done);
        const int64_t at = from + line * strides[across] * each_ + done * step;
        const auto span = static_cast<size_t>((count - 1) * step + each_);
        std::byte* place = to + line * to_line + done * to_step;
        const bool direct = step == each_ && to_step == each_;
        std::byte* read = direct ? place : run.reserve(static_cast<int64_t>(span));
        read_chunk(reader, part, at, {read, span});
        for (int64_t i = 0; !direct && i < count; ++i) {
          std::memcpy(place + i * to_step, read + i * step, static_cast<size_t>(each_));
        }
      }
    }
  }

  Dims shape_;
  int64_t each_;
  std::vector<const SourceChunk*> parts_;
};

}  // namespace

bool is_row_major(const Dims& shape, const Dims& strides) {
  const Dims plain = row_major_strides(shape);
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    if (shape[axis] > 1 && strides[axis] != plain[axis]) return false;
  }
  return true;
}

bool is_one_run(const ContainerTensor& tensor) {
  if (tensor.chunks.size() != 1) return false;
  const Chunk& chunk = tensor.chunks.front();
  return chunk.box.shape == tensor.shape && chunk.framing == Chunk::Framing::kNone &&
         is_row_major(tensor.shape, chunk.strides);
}

BlobPtr joined_blob(const Container::value_type& entry, std::vector<const SourceChunk*> parts) {
  const auto& [name, tensor] = entry;
  const Dims shape = as_matrix(tensor.shape, 1);
  Dims steps = shape;
  std::fill_n(&steps[0], steps.size(), 1);
  std::erase_if(parts, [](const SourceChunk* part) { return volume(part->box().shape) == 0; });
  if (parts.empty()) fail("tensor {} holds nothing", name);
  std::vector<Lattice> boxes;
  boxes.reserve(parts.size());
  for (const SourceChunk* part : parts) {
    boxes.push_back({as_matrix(part->box().origin, 0), as_matrix(part->box().shape, 1), steps});
  }
  if (const auto fault = find_tiling_fault(shape, boxes)) {
    fail("the chunks of tensor {} {} at element {}; the checkpoint is incomplete or damaged", name,
         fault->times == 0 ? "leave a hole" : "overlap", to_string(fault->position));
  }
  return std::make_shared<JoinedBlob>(tensor, std::move(parts));
}

}  // namespace reloom

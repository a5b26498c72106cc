#include "live/copies.h"

#include <map>

#include "source/gatherer.h"
#include "source/indices.h"

namespace reloom {
namespace {

void check_inside(const FlatBuffer& buffer, int64_t first, const Dims& shape, const Dims& strides) {
  const int64_t needed = checked_add(checked_mul(first, size_of(buffer.dtype)),
                                     byte_extent(buffer.dtype, shape, strides));
  if (first < 0 || needed > std::ssize(buffer.bytes)) {
    fail(
        "a tensor has {} bytes, but the plan needs {}; has the model changed since it was planned?",
        buffer.bytes.size(), needed);
  }
}

// A buffer, dressed as the chunk that a move reads.
struct Input {
  Input(const FlatBuffer& buffer, size_t index)
      : tensor("in memory", describe(buffer)), chunk(tensor, tensor.second.chunks.front(), index) {}

  static ContainerTensor describe(const FlatBuffer& buffer) {
    const int64_t size = std::ssize(buffer.bytes);
    const Dims shape = {size / size_of(buffer.dtype)};
    return {buffer.dtype,
            shape,
            {{Box::whole(shape), memory_blob("memory", buffer.bytes, nullptr), 0, size}}};
  }

  Container::value_type tensor;
  SourceChunk chunk;
};

}  // namespace

void run_copies(std::span<const Copy> copies, std::span<const FlatBuffer> sources,
                const FlatBuffer& target) {
  std::map<size_t, Input> inputs;
  std::vector<Move> moves;
  for (const auto& [tensor, stride, shift] : copies) {
    if (tensor >= sources.size()) fail("the plan reads tensor {} of {}", tensor, sources.size());
    if (const DType dtype = sources[tensor].dtype;
        (dtype != target.dtype || shift != 0) && !recodes_indices(dtype, target.dtype) &&
        !(is_weight_dtype(dtype) && is_weight_dtype(target.dtype))) {
      fail("a buffer of {} cannot be cast to {}", name_of(dtype), name_of(target.dtype));
    }
    const Dims shape = {stride.lines, stride.length};
    check_inside(sources[tensor], stride.from, shape, {stride.from_line, stride.from_step});
    check_inside(target, stride.to, shape, {stride.to_line, stride.to_step});
    const Input& input = inputs.try_emplace(tensor, sources[tensor], tensor).first->second;
    moves.push_back(make_move(stride, &input.chunk, nullptr, target.bytes.data(), target.dtype));
    moves.back().shift = shift;
  }
  Gatherer().run_moves(moves);
}

}  // namespace reloom

#include "containers/container.h"

#include "containers/bytes.h"
#include "containers/torch_archive.h"
#include "tensor/fold.h"

namespace reloom {

void check_tensor_count(size_t count) {
  constexpr size_t kMostTensors = size_t{1} << 19;
  if (count > kMostTensors) fail("there are more tensors than the limit of {}", kMostTensors);
}

int64_t byte_extent(DType dtype, const Dims& shape, const Dims& strides) {
  if (strides.size() != shape.size() ||
      std::ranges::any_of(strides, [](int64_t stride) { return stride < 0; })) {
    fail("the strides {} do not suit the shape {}", to_string(strides), to_string(shape));
  }
  if (volume(shape) == 0) return 0;
  int64_t count = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    count = checked_add(count, checked_mul(shape[axis] - 1, strides[axis]));
  }
  return checked_mul(count, size_of(dtype));
}

Payload locate_payload(const Chunk& chunk, DType dtype) {
  const Dims& shape = chunk.box.shape;
  if (chunk.framing == Chunk::Framing::kTorchZip) {
    return locate_torch_tensor(*chunk.blob, chunk.offset, chunk.length, dtype, shape);
  }
  chunk.blob->check_range(chunk.offset, chunk.length);
  return in_context(chunk.blob->name(), [&] {
    const Dims strides = chunk.strides.empty() ? row_major_strides(shape) : chunk.strides;
    const int64_t extent = byte_extent(dtype, shape, strides);
    if (extent > chunk.length) {
      fail("{} {} needs {} bytes, but has {}", name_of(dtype), to_string(shape), extent,
           chunk.length);
    }
    return Payload{chunk.offset, strides, chunk.checksum};
  });
}

ContainerTensor folded(const ContainerTensor& tensor, const Dims& shape, int64_t& cuts) {
  constexpr int64_t kMostCuts = 1 << 20;
  ContainerTensor result{tensor.dtype, shape, {}, tensor.computed_from};
  for (const Chunk& chunk : tensor.chunks) {
    const Payload payload = locate_payload(chunk, tensor.dtype);
    const auto parts = fold_box(chunk.box, payload.strides, tensor.shape, shape);
    cuts += std::max<int64_t>(std::ssize(parts) - 1, 0);
    if (cuts > kMostCuts) fail("the chunks fall into more parts than the limit of {}", kMostCuts);
    for (const auto& [box, offset, strides] : parts) {
      result.chunks.push_back({box, chunk.blob, payload.offset + offset * size_of(tensor.dtype),
                               byte_extent(tensor.dtype, box.shape, strides), Chunk::Framing::kNone,
                               strides == row_major_strides(box.shape) ? Dims() : strides,
                               payload.checksum});
    }
  }
  return result;
}

std::string Frame::tail_with(std::uint32_t crc) const {
  std::string bytes;
  append_little_endian(bytes, crc, 4);
  std::string filled = tail;
  for (const size_t position : crc_positions) filled.replace(position, bytes.size(), bytes);
  return filled;
}

std::string framed(Frame frame, std::string_view payload) {
  frame.head += payload;
  frame.head += frame.tail_with(crc32_of(payload));
  return std::move(frame.head);
}

}  // namespace reloom

#include "verify/recording.h"

#include <tuple>

#include "base/text.h"
#include "containers/safetensors.h"
#include "kernels/kernels.h"

namespace reloom {
namespace {

const ContainerTensor& find_tensor(const Container& tensors, std::string_view name) {
  const auto found = tensors.find(name);
  if (found != tensors.end()) return found->second;
  std::vector<std::string> names;
  for (const auto& [other, tensor] : tensors) names.push_back(other);
  fail("it has no tensor {}, but {}; record both input_ids and logits", name,
       names.empty() ? "is empty" : "has " + list_some(names));
}

template <typename Integer>
std::vector<int64_t> read_integers(const Chunk& chunk) {
  std::vector<Integer> values(static_cast<size_t>(chunk.length) / sizeof(Integer));
  chunk.blob->read(chunk.offset, std::as_writable_bytes(std::span(values)));
  return {values.begin(), values.end()};
}

std::vector<int64_t> read_ids(const ContainerTensor& ids) {
  const Chunk& chunk = ids.chunks.front();
  switch (ids.dtype) {
    case DType::kU8:
      return read_integers<std::uint8_t>(chunk);
    case DType::kI8:
      return read_integers<std::int8_t>(chunk);
    case DType::kU16:
      return read_integers<std::uint16_t>(chunk);
    case DType::kI16:
      return read_integers<std::int16_t>(chunk);
    case DType::kU32:
      return read_integers<std::uint32_t>(chunk);
    case DType::kI32:
      return read_integers<std::int32_t>(chunk);
    case DType::kU64:
    case DType::kI64:
      return read_integers<std::int64_t>(chunk);
    default:
      fail("input_ids are {}, but must be integers", name_of(ids.dtype));
  }
}

// The shape as [sequences, ...], which one sequence may leave out.
Dims batched(const Dims& shape, size_t rank) {
  if (shape.size() + 1 != rank) return shape;
  Dims full{1};
  for (const int64_t size : shape) full.push_back(size);
  return full;
}

void check_logits(const ContainerTensor& logits, const Dims& ids_shape, int64_t vocab) {
  const Dims ids = batched(ids_shape, 2);
  const Dims shape = batched(logits.shape, 3);
  if (shape.size() != 3 || shape[0] != ids[0] || shape[1] != ids[1]) {
    fail("logits have the shape {}, but input_ids of {} need {}: a row for each token, batch first",
         to_string(logits.shape), to_string(ids_shape), to_string({ids[0], ids[1], vocab}));
  }
  if (shape.back() < vocab) {
    fail(
        "logits have {} columns, but the model's vocabulary is {}; under tensor parallelism, "
        "gather the columns of all ranks",
        shape.back(), vocab);
  }
  if (!is_weight_dtype(logits.dtype)) {
    fail("logits are {}; save them as f32, bf16 or f16", name_of(logits.dtype));
  }
}

}  // namespace

Recording::Recording(const std::filesystem::path& file, int64_t vocab, bool scores)
    : vocab_(vocab) {
  const Container tensors = read_safetensors(open_blob(file)).tensors;
  in_context(file.string(), [&] {
    const ContainerTensor& ids = find_tensor(tensors, "input_ids");
    logits_ = find_tensor(tensors, "logits");
    const Dims shape = batched(ids.shape, 2);
    if (shape.size() != 2 || volume(shape) == 0) {
      fail("input_ids have the shape {}, but must be [tokens] or [sequences, tokens], not empty",
           to_string(ids.shape));
    }
    pooled_ = scores && logits_.shape == Dims{shape[0], vocab};
    if (pooled_) logits_.shape = {shape[0], 1, vocab};
    if (scores && !logits_.shape.empty() && logits_.shape.back() != vocab) {
      fail("logits have the shape {}, but the last axis must be that of the head's {} labels",
           to_string(logits_.shape), vocab);
    }
    check_logits(logits_, pooled_ ? Dims{shape[0], 1} : ids.shape, vocab);
    tokens_ = {shape[0], read_ids(ids)};
  });
}

void Recording::read(int64_t token, float* out) const {
  const Chunk& chunk = logits_.chunks.front();
  const int64_t size = size_of(logits_.dtype);
  const std::string row =
      chunk.blob->read_string(chunk.offset + token * logits_.shape.back() * size, vocab_ * size);
  const SourceLines in{plain_encoding(logits_.dtype),
                       {{reinterpret_cast<const std::byte*>(row.data())}},
                       {},
                       1,
                       vocab_};
  std::ignore = convert_lines(in, DType::kF32, {{reinterpret_cast<std::byte*>(out)}});
}

}  // namespace reloom

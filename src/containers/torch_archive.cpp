#include "containers/torch_archive.h"

#include <array>

#include "base/json.h"
#include "containers/pickle_json.h"
#include "containers/pickle_writer.h"
#include "containers/torch_file.h"
#include "containers/torch_types.h"
#include "containers/zip_writer.h"

namespace reloom {
namespace {

using pickle::Kind;
using pickle::Op;

constexpr int64_t kMaxTensorPickle = 64 * kKiB;

constexpr zip::SmallMember kByteOrder{"archive/byteorder", "little"};
constexpr zip::SmallMember kVersion{"archive/version", "3\n"};
constexpr std::string_view kPickleName = "archive/data.pkl";

// For a file that does not outlive the call.
BlobPtr borrowed_blob(const Blob& blob) { return {BlobPtr(), &blob}; }

std::string place_name(const Blob& blob, int64_t offset, int64_t length) {
  if (length == blob.size()) return blob.name();
  return fmt::format("{}, record at byte {}", blob.name(), offset);
}

std::string tensor_pickle(DType dtype, const Dims& shape, int64_t bytes) {
  const DTypeInfo& type = info(dtype);
  const bool untyped = type.torch_storage.empty();
  pickle::Writer out;
  out.global(kTorchUtils, untyped ? kRebuildUntyped : kRebuildTyped);
  out.op(Op::kMark);

  out.op(Op::kMark);
  out.text("storage");
  out.global(untyped ? "torch.storage" : "torch", untyped ? "UntypedStorage" : type.torch_storage);
  out.text("0");
  out.text("cpu");
  out.integer(untyped ? bytes : volume(shape));
  out.op(Op::kTuple);
  out.op(Op::kBinPersId);

  out.integer(0);
  out.tuple(shape);
  out.tuple(row_major_strides(shape));
  out.boolean(false);
  out.global("collections", "OrderedDict");
  out.op(Op::kEmptyTuple);
  out.op(Op::kReduce);
  if (untyped) out.global("torch", type.torch);
  out.op(Op::kTuple);
  out.op(Op::kReduce);
  return std::move(out).finish();
}

}  // namespace

Json read_torch_object(const Blob& blob, int64_t offset, int64_t length) {
  return in_context(place_name(blob, offset, length), [&] {
    const TorchFile file(borrowed_blob(blob), offset, length, TorchFile::kMaxPickle);
    return pickle::to_json(file.document());
  });
}

std::map<std::string, Container> read_torch_state_dicts(
    const BlobPtr& blob, const std::function<bool(std::string_view)>& wanted_dict,
    const std::function<bool(std::string_view)>& wanted_tensor) {
  return in_context(blob->name(), [&] {
    const TorchFile file(blob);
    std::map<std::string, Container> dicts;
    size_t count = 0;
    for (const auto& [key, dict] : dict_entries(file.root())) {
      if (key.kind != Kind::kText || !wanted_dict(key.as_text())) continue;
      Container& tensors = dicts[std::string(key.as_text())];
      for (const DictEntry& entry : dict_entries(dict)) {
        const std::string name = tensor_name(entry.key);
        if (!wanted_tensor(name)) continue;
        check_tensor_count(++count);
        tensors[name] = in_context("tensor " + name, [&] { return file.tensor(entry.value); });
      }
    }
    return dicts;
  });
}

Payload locate_torch_tensor(const Blob& blob, int64_t offset, int64_t length, DType dtype,
                            const Dims& shape) {
  return in_context(place_name(blob, offset, length), [&] {
    const TorchFile file(borrowed_blob(blob), offset, length, kMaxTensorPickle);
    const TorchView view = torch_view(file.root());
    if (view.dtype != dtype || view.shape != shape) {
      fail("the index says {} {}, but the record holds {} {}", name_of(dtype), to_string(shape),
           name_of(view.dtype), to_string(view.shape));
    }
    const Chunk chunk = file.tensor(file.root()).chunks.front();
    return Payload{chunk.offset, view.strides, chunk.checksum};
  });
}

std::string torch_object_archive(const Json& value) {
  const std::string bytes = pickle::from_json(value);
  const std::array members = {zip::SmallMember{kPickleName, bytes}, kByteOrder};
  return framed(zip::frame(members, kVersion.name, std::ssize(kVersion.content)), kVersion.content);
}

Frame torch_tensor_frame(DType dtype, const Dims& shape) {
  const int64_t size = checked_mul(volume(shape), size_of(dtype));
  const std::string bytes = tensor_pickle(dtype, shape, size);
  const std::array members = {zip::SmallMember{kPickleName, bytes}, kByteOrder, kVersion};
  return zip::frame(members, "archive/data/0", size);
}

}  // namespace reloom

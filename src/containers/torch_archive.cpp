#include "containers/torch_archive.h"

#include <array>

#include "base/json.h"
#include "containers/pickle_json.h"
#include "containers/pickle_writer.h"
#include "containers/torch_types.h"
#include "containers/zip_reader.h"
#include "containers/zip_writer.h"

namespace reloom {
namespace {

using pickle::Kind;
using pickle::Op;
using pickle::Value;

constexpr int64_t kMaxObjectPickle = 256 * kMiB;
constexpr int64_t kMaxTensorPickle = 64 * kKiB;
constexpr int64_t kMaxByteOrderSize = 16;

constexpr std::string_view kUtils = "torch._utils";
constexpr std::string_view kRebuildTyped = "_rebuild_tensor_v2";
// For dtypes that have no storage class.
constexpr std::string_view kRebuildUntyped = "_rebuild_tensor_v3";

constexpr zip::SmallMember kByteOrder{"archive/byteorder", "little"};
constexpr zip::SmallMember kVersion{"archive/version", "3\n"};
constexpr std::string_view kPickleName = "archive/data.pkl";

// A tensor as a pickle describes it: a view of a storage, which is a member of the archive.
struct TensorView {
  DType dtype = DType::kBF16;
  Dims shape;
  Dims strides;
  int64_t first_element = 0;
  std::string_view storage_key;
  int64_t storage_bytes = 0;
};

TensorView tensor_view(Value value) {
  if (value.is_instance(kUtils, "_rebuild_parameter") && value.instance->arguments.size != 0) {
    value = value.instance->arguments.items()[0];
  }
  const bool untyped = value.is_instance(kUtils, kRebuildUntyped);
  if (!untyped && !value.is_instance(kUtils, kRebuildTyped)) {
    fail("expected a plain tensor, found {}", value.describe());
  }
  // Storage, offset, shape, strides, requires_grad, hooks, the dtype if untyped, and maybe flags.
  const std::span<const Value> arguments = value.instance->arguments.items();
  const size_t required = untyped ? 7 : 6;
  if (arguments.size() < required || arguments[0].kind != Kind::kPersistentId) {
    fail("the tensor's description is incomplete");
  }
  for (const Value& flags : arguments.subspan(required)) {
    if (flags.kind != Kind::kNone && !flags.entries().empty()) {
      fail("the tensor is a negated or conjugated view; save a clone of it");
    }
  }
  // "storage", class, key, device, length.
  const std::span<const Value> storage = arguments[0].elements->items();
  if (storage.size() != 5 || storage[0].as_text() != "storage") {
    fail("the tensor's storage is not described as torch.save does");
  }
  const DType unit = storage[1].name() == "UntypedStorage"
                         ? DType::kU8
                         : torch_dtype(storage[1], &DTypeInfo::torch_storage);
  return {.dtype = untyped ? torch_dtype(arguments[6]) : unit,
          .shape = arguments[2].as_dims(),
          .strides = arguments[3].as_dims(),
          .first_element = arguments[1].as_int(),
          .storage_key = storage[2].as_text(),
          .storage_bytes = checked_mul(storage[4].as_int(), size_of(unit))};
}

class Archive {
 public:
  Archive(const Blob& blob, int64_t offset, int64_t length, int64_t max_pickle_size)
      : zip_(blob, offset, length),
        // All members are in one folder, which torch names after the file.
        folder_(zip_.first_name().substr(0, zip_.first_name().find('/') + 1)),
        document_(zip_.read(folder_ + "data.pkl", max_pickle_size)) {
    const std::string name = folder_ + "byteorder";
    if (!zip_.contains(name)) return;
    const std::string order = zip_.read(name, kMaxByteOrderSize);
    if (order != kByteOrder.content) {
      fail("the byte order is '{}'; load and save it on a little-endian machine", order);
    }
  }

  [[nodiscard]] const pickle::Document& document() const { return document_; }

  [[nodiscard]] Payload locate(const TensorView& view) const {
    const auto storage = zip_.locate(fmt::format("{}data/{}", folder_, view.storage_key));
    if (storage.size != view.storage_bytes) {
      fail("the tensor's storage should have {} bytes, but has {}", view.storage_bytes,
           storage.size);
    }
    const int64_t start = checked_mul(view.first_element, size_of(view.dtype));
    if (start < 0 || start > storage.size - byte_extent(view.dtype, view.shape, view.strides)) {
      fail("the tensor (shape {}, strides {}, offset {}) lies outside its storage of {} bytes",
           to_string(view.shape), to_string(view.strides), view.first_element, storage.size);
    }
    Payload payload{storage.offset + start, view.strides, std::nullopt};
    if (storage.crc != 0) payload.checksum = Checksum{storage.offset, storage.size, storage.crc};
    return payload;
  }

 private:
  zip::Reader zip_;
  std::string folder_;
  pickle::Document document_;
};

// Of a dict or an OrderedDict: keys and values, in turn.
std::span<const Value> dict_entries(const Value& value) {
  if (!value.is_instance("collections", "OrderedDict")) return value.entries();
  const auto* contents = value.instance->contents;
  return contents == nullptr ? std::span<const Value>() : contents->entries.view();
}

ContainerTensor locate_in(const Archive& archive, const BlobPtr& blob, const Value& value) {
  const TensorView view = tensor_view(value);
  const Payload payload = archive.locate(view);
  const Chunk chunk{Box::whole(view.shape), blob,
                    payload.offset,         byte_extent(view.dtype, view.shape, view.strides),
                    Chunk::Framing::kNone,  payload.strides,
                    payload.checksum};
  return {view.dtype, view.shape, {chunk}};
}

std::string place_name(const Blob& blob, int64_t offset, int64_t length) {
  if (length == blob.size()) return blob.name();
  return fmt::format("{}, record at byte {}", blob.name(), offset);
}

std::string tensor_pickle(DType dtype, const Dims& shape, int64_t bytes) {
  const DTypeInfo& type = info(dtype);
  const bool untyped = type.torch_storage.empty();
  pickle::Writer out;
  out.global(kUtils, untyped ? kRebuildUntyped : kRebuildTyped);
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
    return pickle::to_json(Archive(blob, offset, length, kMaxObjectPickle).document());
  });
}

std::map<std::string, Container> read_torch_state_dicts(
    const BlobPtr& blob, const std::function<bool(std::string_view)>& wanted_dict,
    const std::function<bool(std::string_view)>& wanted_tensor) {
  return in_context(blob->name(), [&] {
    const Archive archive(*blob, 0, blob->size(), kMaxObjectPickle);
    std::map<std::string, Container> dicts;
    size_t count = 0;
    const std::span<const Value> top = dict_entries(archive.document().root());
    for (size_t i = 0; i + 1 < top.size(); i += 2) {
      if (top[i].kind != Kind::kText || !wanted_dict(top[i].as_text())) continue;
      Container& tensors = dicts[std::string(top[i].as_text())];
      const std::span<const Value> entries = dict_entries(top[i + 1]);
      for (size_t j = 0; j + 1 < entries.size(); j += 2) {
        const std::string name(entries[j].as_text());
        if (!wanted_tensor(name)) continue;
        check_tensor_count(++count);
        tensors[name] =
            in_context("tensor " + name, [&] { return locate_in(archive, blob, entries[j + 1]); });
      }
    }
    return dicts;
  });
}

Payload locate_torch_tensor(const Blob& blob, int64_t offset, int64_t length, DType dtype,
                            const Dims& shape) {
  return in_context(place_name(blob, offset, length), [&] {
    const Archive archive(blob, offset, length, kMaxTensorPickle);
    const TensorView view = tensor_view(archive.document().root());
    if (view.dtype != dtype || view.shape != shape) {
      fail("the index says {} {}, but the record holds {} {}", name_of(dtype), to_string(shape),
           name_of(view.dtype), to_string(view.shape));
    }
    return archive.locate(view);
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

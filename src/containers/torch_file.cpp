#include "containers/torch_file.h"

#include <algorithm>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "containers/bytes.h"
#include "containers/pickle_reader.h"
#include "containers/zip_format.h"
#include "containers/zip_reader.h"

namespace reloom {
namespace {

using pickle::Value;
using Storages = std::map<std::string, zip::Reader::Member, std::less<>>;

constexpr int64_t kMaxByteOrderSize = 16;
constexpr int64_t kMaxBarePickles = 16 * kMiB;
constexpr std::string_view kBareMagic = "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

[[noreturn]] void refuse_byte_order(std::string_view order) {
  fail("the byte order is '{}'; load and save it on a little-endian machine", order);
}

bool has_signature(const Blob& blob, int64_t position, std::uint32_t signature) {
  return position >= 0 && position + 4 <= blob.size() &&
         little_endian(blob.read_string(position, 4)) == signature;
}

bool starts_bare(const Blob& blob) {
  const std::string head = blob.read_string(0, std::min<int64_t>(blob.size(), 32));
  return head.starts_with('\x80') && head.find(kBareMagic) != std::string::npos;
}

// Before PyTorch 1.6, the storages follow the pickles in the order of `keys`, each after a count of
// its elements. Only the object's pickle tells how large those are.
Storages bare_storages(const Blob& blob, int64_t position, const pickle::Document& object,
                       const Value& keys) {
  std::map<std::string_view, DType> units;
  for (const Value& id : object.persistent_ids()) {
    // The other kind holds the source of a pickled module's class.
    if (id.elements->items().empty() || id.elements->items()[0].as_text() != "storage") continue;
    const TorchStorage storage = torch_storage(id);
    units.emplace(storage.key, storage.unit);
  }
  Storages storages;
  for (const Value& key : keys.items()) {
    const auto unit = units.find(key.as_text());
    if (unit == units.end()) fail("the file is damaged: it lists a storage that nothing uses");
    if (blob.size() - position < 8) fail("the file is truncated: it ends before its last tensor");
    const auto count = static_cast<int64_t>(little_endian(blob.read_string(position, 8)));
    const int64_t size = checked_mul(count, size_of(unit->second));
    position += 8;
    if (size < 0 || size > blob.size() - position) {
      fail("the file is truncated: it ends before its last tensor");
    }
    storages[std::string(key.as_text())] = {position, size, 0};
    position += size;
  }
  return storages;
}

}  // namespace

class TorchFile::Contents {
 public:
  Contents(const Blob& blob, int64_t offset, int64_t length, int64_t max_pickle) {
    zip_ = std::make_unique<zip::Reader>(blob, offset, length);
    // All members are in one folder, which torch names after the file.
    folder_ = zip_->first_name().substr(0, zip_->first_name().find('/') + 1);
    document_ = std::make_unique<pickle::Document>(zip_->read(folder_ + "data.pkl", max_pickle));
    const std::string name = folder_ + "byteorder";
    if (!zip_->contains(name)) return;
    const std::string order = zip_->read(name, kMaxByteOrderSize);
    if (order != "little") refuse_byte_order(order);
  }

  // Five pickles: a magic number, a version, facts of the machine, the object, its storages' keys.
  explicit Contents(const Blob& bare) {
    const std::string head = bare.read_string(0, std::min(bare.size(), kMaxBarePickles));
    std::string_view rest = head;
    const auto next = [&] { return std::string(pickle::take_pickle(rest)); };
    next();
    next();
    const pickle::Document machine(next());
    if (find_entry(machine.root(), "little_endian").integer != 1) refuse_byte_order("big");
    document_ = std::make_unique<pickle::Document>(next());
    const pickle::Document keys(next());
    bare_ = bare_storages(bare, std::ssize(head) - std::ssize(rest), *document_, keys.root());
  }

  [[nodiscard]] const pickle::Document& document() const { return *document_; }
  [[nodiscard]] std::string_view folder() const { return folder_; }

  [[nodiscard]] zip::Reader::Member storage(std::string_view key) const {
    if (zip_) return zip_->locate_quickly(fmt::format("{}data/{}", folder_, key));
    const auto found = bare_.find(key);
    if (found == bare_.end()) fail("the file is damaged: it lacks the tensor's storage");
    return found->second;
  }

 private:
  std::unique_ptr<zip::Reader> zip_;
  std::string folder_;
  Storages bare_;
  std::unique_ptr<pickle::Document> document_;
};

TorchFile::TorchFile(const BlobPtr& blob)
    : blob_(blob),
      contents_(starts_bare(*blob)
                    ? std::make_unique<Contents>(*blob)
                    : std::make_unique<Contents>(*blob, 0, blob->size(), kMaxPickle)) {}

TorchFile::TorchFile(BlobPtr blob, int64_t offset, int64_t length, int64_t max_pickle)
    : blob_(std::move(blob)),
      contents_(std::make_unique<Contents>(*blob_, offset, length, max_pickle)) {}

TorchFile::TorchFile(TorchFile&&) noexcept = default;
TorchFile& TorchFile::operator=(TorchFile&&) noexcept = default;
TorchFile::~TorchFile() = default;

const pickle::Document& TorchFile::document() const { return contents_->document(); }
const Value& TorchFile::root() const { return document().root(); }

std::string_view TorchFile::saved_name() const {
  return contents_->folder().substr(0, contents_->folder().find('/'));
}

ContainerTensor TorchFile::tensor(const Value& value) const {
  const TorchView view = torch_view(value);
  const auto storage = contents_->storage(view.storage.key);
  if (storage.size != view.storage.bytes) {
    fail("the tensor's storage should have {} bytes, but has {}", view.storage.bytes, storage.size);
  }
  const int64_t extent = byte_extent(view.dtype, view.shape, view.strides);
  // An empty view may start anywhere.
  const int64_t start = extent == 0 ? 0 : checked_mul(view.first_element, size_of(view.dtype));
  if (start < 0 || start > storage.size - extent) {
    fail("the tensor (shape {}, strides {}, offset {}) lies outside its storage of {} bytes",
         to_string(view.shape), to_string(view.strides), view.first_element, storage.size);
  }
  Chunk chunk{Box::whole(view.shape), blob_, storage.offset + start, extent};
  const Dims dense = row_major_strides(view.shape);
  for (size_t axis = 0; axis < dense.size() && extent != 0; ++axis) {
    if (view.shape[axis] > 1 && view.strides[axis] != dense[axis]) chunk.strides = view.strides;
  }
  if (storage.crc != 0) chunk.checksum = Checksum{storage.offset, storage.size, storage.crc};
  return {view.dtype, view.shape, {std::move(chunk)}};
}

Container TorchFile::state_dict(const Value& dict) const {
  const std::vector<DictEntry> entries = dict_entries(dict);
  check_tensor_count(entries.size());
  Container tensors;
  for (const DictEntry& entry : entries) {
    const std::string name = tensor_name(entry.key);
    if (is_extra_state(name)) continue;
    tensors[name] = in_context("tensor " + name, [&] { return tensor(entry.value); });
  }
  return tensors;
}

bool starts_as_torch_file(const Blob& blob) {
  return has_signature(blob, 0, zip::kLocalSignature) || starts_bare(blob);
}

bool is_cut_short(const Blob& blob) {
  return blob.size() < 4 || (has_signature(blob, 0, zip::kLocalSignature) &&
                             !has_signature(blob, blob.size() - zip::kEndSize, zip::kEndSignature));
}

Container read_torch_state_dict(const BlobPtr& blob) {
  return in_context(blob->name(), [&] {
    const TorchFile file(blob);
    return file.state_dict(file.root());
  });
}

}  // namespace reloom

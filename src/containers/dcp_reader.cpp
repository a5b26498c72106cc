#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "base/file.h"
#include "containers/dcp.h"
#include "containers/pickle_reader.h"
#include "containers/torch_types.h"

namespace reloom {
namespace {

using pickle::Kind;
using pickle::Value;

// About twenty million records.
constexpr int64_t kMaxIndexSize = 8 * kGiB;
constexpr size_t kMaxNameLength = 4096;
constexpr std::string_view kModule = "torch.distributed.checkpoint.metadata";
// Megatron stores each rank's save plan as well, which more than doubles the index.
constexpr pickle::Shortcut kSkipPlans{.needed = "storage_data", .unused = "all_local_plans"};

struct DataFile {
  BlobPtr blob;  // Null until a wanted key needs it.
  int64_t end = 0;
  std::string_view last_key;
};

struct Record {
  Dims origin;
  std::string_view file;
  int64_t offset = 0;
  int64_t length = 0;
  bool claimed = false;
};

struct Entry {
  Value description;
  bool wanted = false;
  std::vector<Record> records;
};

std::string_view name_in(const Value& value) {
  const std::string_view name = value.as_text();
  if (name.size() > kMaxNameLength) fail("a name is longer than {} bytes", kMaxNameLength);
  return name;
}

DType dtype_in(const Value& properties) {
  const Value& state = properties.as_instance().state;
  // Early versions of torch pickled the attributes by name.
  if (state.kind == Kind::kDict) return torch_dtype(properties.attribute("dtype"));
  if (state.items().empty()) fail("its properties name no dtype");
  return torch_dtype(state.items()[0]);
}

class IndexReader {
 public:
  explicit IndexReader(fs::path folder) : folder_(std::move(folder)) {}

  DcpCheckpoint read(const Value& root, const std::function<bool(std::string_view)>& wanted) {
    const std::span<const Value> keys = root.attribute("state_dict_metadata").entries();
    for (size_t i = 0; i < keys.size(); i += 2) {
      const std::string_view key = name_in(keys[i]);
      if (!entries_.emplace(key, Entry{keys[i + 1], wanted(key), {}}).second) {
        fail("the key '{}' appears twice", key);
      }
    }
    const std::span<const Value> places = root.attribute("storage_data").entries();
    for (size_t i = 0; i < places.size(); i += 2) {
      const std::string_view key = name_in(places[i].attribute("fqn"));
      in_context(key, [&] { add_record(key, places[i], places[i + 1]); });
    }
    for (size_t i = 0; i < keys.size(); i += 2) {
      const std::string_view key = keys[i].as_text();
      in_context(key, [&] { add_entry(key, entries_.at(key)); });
    }
    std::ranges::sort(result_.unwanted);
    return std::move(result_);
  }

 private:
  void add_record(std::string_view key, const Value& index, const Value& place) {
    Record record{.origin = {},
                  .file = name_in(place.attribute("relative_path")),
                  .offset = place.attribute("offset").as_int(),
                  .length = place.attribute("length").as_int()};
    if (record.offset < 0 || record.length < 0) fail("a record has a negative offset or length");
    DataFile& file = files_[record.file];
    if (const int64_t end = checked_add(record.offset, record.length); end > file.end) {
      file.end = end;
      file.last_key = key;
    }

    const auto entry = entries_.find(key);
    if (entry == entries_.end()) fail("it has a record, but no description");
    if (!entry->second.wanted) return;
    const Value transforms = place.find_attribute("transform_descriptors");
    if (transforms.kind != Kind::kNone && !transforms.items().empty()) {
      fail(
          "its record in {} is compressed or otherwise transformed (transform_descriptors); "
          "save the checkpoint without stream extensions",
          record.file);
    }
    const Value origin = index.find_attribute("offset");
    if (origin.kind != Kind::kNone) record.origin = origin.as_dims();
    entry->second.records.push_back(record);
  }

  void add_entry(std::string_view key, Entry& entry) {
    if (!entry.wanted) {
      result_.unwanted.emplace_back(key);
      return;
    }
    std::vector<Record> records = std::move(entry.records);
    std::ranges::sort(records, std::less(), &Record::origin);
    if (const auto twin = std::ranges::adjacent_find(records, {}, &Record::origin);
        twin != records.end()) {
      fail("it has two records at {}", to_string(twin->origin));
    }
    if (entry.description.is_instance(kModule, "TensorStorageMetadata")) {
      result_.tensors.emplace(key, tensor(entry.description, records));
      check_tensor_count(result_.tensors.size());
    } else if (entry.description.is_instance(kModule, "BytesStorageMetadata")) {
      if (records.size() != 1)
        fail("the object should have one record, but has {}", records.size());
      const Record& record = records.front();
      result_.objects.emplace(key, DcpObject{open(record.file), record.offset, record.length});
    } else {
      fail("expected the description of a tensor or an object, found {}",
           entry.description.describe());
    }
  }

  ContainerTensor tensor(const Value& description, std::vector<Record>& records) {
    ContainerTensor result{
        dtype_in(description.attribute("properties")), description.attribute("size").as_dims(), {}};
    checked_mul(volume(result.shape), size_of(result.dtype));
    const std::span<const Value> chunks = description.attribute("chunks").items();
    result.chunks.reserve(records.size());
    for (const Value& chunk : chunks) {
      const Box box{chunk.attribute("offsets").as_dims(), chunk.attribute("sizes").as_dims()};
      if (box.shape.size() == result.shape.size() && volume(box.shape) == 0) {
        if (++empty_chunks_ > kMaxEmptyChunks) fail("the index has too many empty chunks");
        continue;
      }
      if (!box.lies_in(result.shape)) {
        fail("the chunk of shape {} at {} lies outside the tensor's shape {}", to_string(box.shape),
             to_string(box.origin), to_string(result.shape));
      }
      const auto record =
          std::ranges::lower_bound(records, box.origin, std::less(), &Record::origin);
      if (record == records.end() || record->origin != box.origin) {
        fail("the chunk at {} has no record", to_string(box.origin));
      }
      if (std::exchange(record->claimed, true)) {
        fail("it has two chunks at {}", to_string(box.origin));
      }
      result.chunks.push_back(
          {box, open(record->file), record->offset, record->length, Chunk::Framing::kTorchZip});
    }
    return result;
  }

  const BlobPtr& open(std::string_view name) {
    DataFile& file = files_.at(name);
    if (file.blob) return file.blob;
    file.blob = open_blob(path_inside(folder_, name));
    if (const int64_t size = file.blob->size(); size != file.end) {
      fail("{} is {}: it has {} bytes, but its last record, of '{}', ends at {}; copy it again",
           file.blob->name(), size < file.end ? "truncated" : "too long", size, file.last_key,
           file.end);
    }
    return file.blob;
  }

  // Other chunks each use up a record, which bounds the work if tensors share a list of chunks.
  static constexpr int64_t kMaxEmptyChunks = int64_t{1} << 25;

  fs::path folder_;
  std::unordered_map<std::string_view, Entry> entries_;
  std::unordered_map<std::string_view, DataFile> files_;
  int64_t empty_chunks_ = 0;
  DcpCheckpoint result_;
};

std::vector<DcpKey> tensor_keys(const Value& root) {
  std::unordered_map<std::string_view, std::string_view> innermost;
  if (const Value paths = root.find_attribute("planner_data"); paths.kind == Kind::kDict) {
    const std::span<const Value> entries = paths.entries();
    for (size_t i = 0; i < entries.size(); i += 2) {
      // Other planners keep other things here.
      if (entries[i].kind != Kind::kText || entries[i + 1].kind != Kind::kTuple) continue;
      const std::span<const Value> path = entries[i + 1].items();
      if (!path.empty() && path.back().kind == Kind::kText) {
        innermost[name_in(entries[i])] = path.back().as_text();
      }
    }
  }
  std::vector<DcpKey> keys;
  const std::span<const Value> entries = root.attribute("state_dict_metadata").entries();
  std::unordered_set<std::string_view> seen;
  for (size_t i = 0; i < entries.size(); i += 2) {
    const std::string_view key = name_in(entries[i]);
    if (!seen.insert(key).second) fail("the key '{}' appears twice", key);
    if (!entries[i + 1].is_instance(kModule, "TensorStorageMetadata")) continue;
    const auto found = innermost.find(key);
    const bool nested = found != innermost.end() && key.ends_with(found->second);
    const size_t start = nested ? key.size() - found->second.size() : 0;
    keys.push_back({std::string(key.substr(0, start)), std::string(key.substr(start))});
  }
  return keys;
}

template <typename Read>
auto read_index(const fs::path& folder, Read read) {
  const fs::path path = folder / ".metadata";
  std::string bytes = read_file(path, kMaxIndexSize);
  refuse_lfs_pointer(bytes, path.string());
  return in_context(path.string(), [&] {
    const pickle::Document index(std::move(bytes), kSkipPlans);
    return read(index.root());
  });
}

}  // namespace

DcpCheckpoint read_dcp(const fs::path& folder,
                       const std::function<bool(std::string_view key)>& wanted) {
  return read_index(folder,
                    [&](const Value& root) { return IndexReader(folder).read(root, wanted); });
}

std::vector<DcpKey> list_dcp_tensors(const fs::path& folder) {
  return read_index(folder, tensor_keys);
}

}  // namespace reloom

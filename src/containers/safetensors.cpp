#include "containers/safetensors.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "base/file.h"
#include "base/json.h"
#include "base/json_members.h"
#include "base/team.h"
#include "containers/bytes.h"

namespace reloom {
namespace {

constexpr int64_t kLengthSize = 8;
constexpr int64_t kMaxHeaderSize = 100'000'000;  // The format's own limit.
constexpr int64_t kPageSize = 4 * kKiB;
constexpr std::string_view kMetadataKey = "__metadata__";
constexpr std::string_view kPiecesKey = "DCP_SHARDING_INFO";
constexpr std::string_view kOriginKey = "saved_offsets";

using Shape = std::vector<int64_t>;
constexpr int64_t kByteBits = 8;

// With any axes past those that Dims holds joined to the last that it does.
Dims shortened(std::span<const int64_t> shape) {
  Dims dims(shape.first(std::min(shape.size(), Dims::kMaxRank)));
  for (const int64_t size : shape.subspan(dims.size())) dims.back() = volume({dims.back(), size});
  return dims;
}

int64_t byte_size(DType dtype, std::span<const int64_t> shape) {
  return checked_mul(volume(shortened(shape)), size_of(dtype));
}

const Json& list_at(const Json& entry, std::string_view key) {
  const Json* list = find_value(entry, key);
  if (list == nullptr) fail_missing_key(key);
  if (!list->is_array()) fail("'{}' should be a list, but is {}", key, json_brief(*list));
  return *list;
}

template <typename List = Dims>
List numbers_at(const Json& entry, std::string_view key) {
  List numbers;
  for (const Json& item : list_at(entry, key)) numbers.push_back(json_as<int64_t>(item, key));
  return numbers;
}

// A header counts values that are narrower than a byte one by one.
void count_bytes_in_rows(DType dtype, Shape& shape) {
  const int64_t bits = info(dtype).packed_bits;
  if (bits == 0) return;
  const int64_t values = shape.empty() ? 1 : shape.back();
  if (checked_mul(values, bits) % kByteBits != 0) {
    fail("its rows of {} values do not end on a byte, which is not supported for {}", values,
         name_of(dtype));
  }
  shape.back() = values * bits / kByteBits;
}

std::string stated_shape(DType dtype, Shape shape) {
  if (const int64_t bits = info(dtype).packed_bits; bits > 0) {
    if (shape.empty()) fail("safetensors cannot hold a scalar of {}", name_of(dtype));
    shape.back() = shape.back() * kByteBits / bits;
  }
  return fmt::format("[{}]", fmt::join(shape, ", "));
}

ContainerTensor parse_tensor(const Json& entry, const BlobPtr& blob, int64_t data_start) {
  const auto type = required_value<std::string>(entry, "dtype");
  const std::optional<DType> dtype = find_dtype(&DTypeInfo::safetensors, type);
  if (!dtype) fail("the dtype '{}' is not supported", type);
  auto axes = numbers_at<Shape>(entry, "shape");
  count_bytes_in_rows(*dtype, axes);
  const Dims shape = shortened(axes);
  const Dims range = numbers_at(entry, "data_offsets");
  if (range.size() != 2 || range[0] < 0 || range[1] < range[0]) {
    fail("its data_offsets {} are not a range", to_string(range));
  }
  const int64_t size = byte_size(*dtype, axes);
  if (range[1] - range[0] != size) {
    fail("{} {} needs {} bytes, but its data_offsets span {}", name_of(*dtype), to_string(shape),
         size, range[1] - range[0]);
  }
  ContainerTensor tensor{
      *dtype, shape, {Chunk{Box::whole(shape), blob, checked_add(data_start, range[0]), size}}};
  if (axes.size() > shape.size()) tensor.long_shape = std::move(axes);
  return tensor;
}

void check_filled(const Container& tensors, int64_t data_start, int64_t file_size) {
  std::vector<std::tuple<int64_t, int64_t, std::string_view>> ranges;
  for (const auto& [name, tensor] : tensors) {
    ranges.emplace_back(tensor.chunks[0].offset, tensor.chunks[0].length, name);
  }
  std::ranges::sort(ranges);
  int64_t end = data_start;
  std::string_view previous;
  for (const auto& [offset, length, name] : ranges) {
    if (offset < end) fail("the data of '{}' overlaps that of '{}'", name, previous);
    if (offset > end)
      fail("there is a gap of {} bytes before the data of '{}'", offset - end, name);
    end = checked_add(offset, length);
    if (end > file_size) {
      fail("the file is truncated: it has {} bytes, but '{}' ends at {}; copy or download it again",
           file_size, name, end);
    }
    previous = name;
  }
  if (end < file_size) {
    fail(
        "the file is too long: it has {} bytes, but its tensors end at {}; copy or download it "
        "again",
        file_size, end);
  }
}

std::string read_header(const Blob& blob) {
  if (blob.size() < kLengthSize) fail("the file is truncated: it has {} bytes", blob.size());
  const std::uint64_t size = little_endian(blob.read_string(0, kLengthSize));
  if (size > kMaxHeaderSize) {
    fail("not a safetensors file: its header would have {} bytes, over the limit of {}", size,
         kMaxHeaderSize);
  }
  if (static_cast<int64_t>(size) > blob.size() - kLengthSize) {
    fail("the file is truncated: it has {} bytes, but its header alone needs {}", blob.size(),
         size);
  }
  return blob.read_string(kLengthSize, static_cast<int64_t>(size));
}

std::map<std::string, std::string> parse_metadata(const Json& table) {
  std::map<std::string, std::string> metadata;
  if (table.is_null()) return metadata;
  if (!table.is_object()) fail("expected an object, found {}", json_brief(table));
  for (const auto& item : table.items()) {
    metadata.emplace(item.key(), json_as<std::string>(item.value(), item.key()));
  }
  return metadata;
}

void join_into(Container& all, Container more) {
  all.merge(more);
  check_tensor_count(all.size());
  if (more.empty()) return;
  const auto& [name, tensor] = *more.begin();
  fail("the tensor '{}' is in both {} and {}; remove the file that does not belong", name,
       all.at(name).chunks[0].blob->name(), tensor.chunks[0].blob->name());
}

// The names of the tensors in each file.
std::map<fs::path, std::set<std::string>> parse_index(const Json& index, const fs::path& folder) {
  const Json* table = find_value(index, "weight_map");
  if (table == nullptr || !table->is_object() || table->empty()) {
    fail("its 'weight_map' is missing or lists no tensors");
  }
  check_tensor_count(table->size());
  std::map<std::string, std::set<std::string>> by_name;
  for (const auto& item : table->items()) {
    by_name[json_as<std::string>(item.value(), item.key())].insert(item.key());
  }
  std::map<fs::path, std::set<std::string>> by_path;
  for (auto& [name, tensors] : by_name) {
    // Checked first, and so that "./a" and "a" are one file.
    path_inside(folder, name);
    by_path[folder / fs::path(name).lexically_normal()].merge(tensors);
  }
  return by_path;
}

void place_pieces(std::string_view origins, Container& pieces) {
  // An origin of another rank marks a piece that has no place yet.
  for (auto& [name, piece] : pieces)
    piece.chunks.front().box.origin = Dims::zeros(piece.shape.empty() ? 1 : 0);
  for_each_json_member(origins, [&](const std::string& name, const Json& entry) {
    const auto found = pieces.find(name);
    if (found == pieces.end() || entry.is_null()) return;
    in_context(name, [&] {
      Box& box = found->second.chunks.front().box;
      if (box.origin.size() == box.shape.size()) fail("it appears twice in {}", kPiecesKey);
      box.origin = numbers_at(entry, kOriginKey);
      if (box.origin.size() != box.shape.size() ||
          std::ranges::any_of(box.origin, [](auto at) { return at < 0; })) {
        fail("a piece of shape {} cannot lie at {}", to_string(box.shape), to_string(box.origin));
      }
    });
  });
}

Container read_pieces(const BlobPtr& blob) {
  SafetensorsFile file = read_safetensors(blob);
  if (const auto stated = file.metadata.find(std::string(kPiecesKey));
      stated != file.metadata.end()) {
    in_context(blob->name(), [&] { place_pieces(stated->second, file.tensors); });
  }
  return std::move(file.tensors);
}

using Wholes = std::unordered_map<std::string, ContainerTensor>;

void add_piece(const std::string& name, ContainerTensor piece, Wholes& all) {
  const Box& box = piece.chunks.front().box;
  const size_t rank = box.shape.size();
  if (box.origin.size() != rank) fail("{} does not say where it lies", kPiecesKey);
  if (!piece.long_shape.empty()) fail("a piece may have at most {} axes", Dims::kMaxRank);
  const auto [entry, is_new] = all.try_emplace(name);
  ContainerTensor& whole = entry->second;
  // An empty piece's place means nothing, so it counts only while there is no other.
  if (volume(box.shape) == 0) {
    if (is_new) whole = {piece.dtype, box.shape, {}};
    return;
  }
  if (whole.chunks.empty()) whole = {piece.dtype, Dims::zeros(rank), {}};
  if (whole.dtype != piece.dtype || whole.shape.size() != rank) {
    fail("its dtype or its number of axes is another in {}; the files are of different saves",
         whole.chunks.front().blob->name());
  }
  for (size_t axis = 0; axis < rank; ++axis) {
    whole.shape[axis] = std::max(whole.shape[axis], checked_add(box.origin[axis], box.shape[axis]));
  }
  whole.chunks.push_back(std::move(piece.chunks.front()));
}

const std::string& checked_name(const std::string& name) {
  if (!is_utf8(name) || name == kMetadataKey) fail("safetensors cannot hold the name '{}'", name);
  return name;
}

}  // namespace

bool SafetensorsFile::may_hold_pieces() const { return metadata.contains(std::string(kPiecesKey)); }

SafetensorsFile read_safetensors(const BlobPtr& blob) {
  return in_context(blob->name(), [&] {
    const std::string text = read_header(*blob);
    const int64_t data_start = kLengthSize + std::ssize(text);
    SafetensorsFile file;
    bool has_metadata = false;
    const bool is_object =
        for_each_json_member(text, [&](const std::string& key, const Json& value) {
          const bool is_new = in_context(key, [&] {
            if (key != kMetadataKey)
              return file.tensors.emplace(key, parse_tensor(value, blob, data_start)).second;
            file.metadata = parse_metadata(value);
            return !std::exchange(has_metadata, true);
          });
          if (!is_new) fail("the key '{}' appears twice", key);
          check_tensor_count(file.tensors.size());
        });
    if (!is_object) fail("not a safetensors file: its header is not a JSON object");
    check_filled(file.tensors, data_start, blob->size());
    return file;
  });
}

Container read_safetensors_files(std::span<const fs::path> paths) {
  Container all;
  for (const fs::path& path : paths) join_into(all, read_safetensors(open_blob(path)).tensors);
  return all;
}

Container read_safetensors_pieces(std::span<const fs::path> paths) {
  // Parsing a thousand ranks' headers takes seconds on one core.
  constexpr size_t kBatch = 32;
  constexpr int kMostThreads = 8;
  Runner runner({});
  Team team(runner, paths.size() > kBatch ? std::min(runner.threads(), kMostThreads) : 1);
  Wholes all;
  for (size_t first = 0; first < paths.size(); first += kBatch) {
    std::vector<BlobPtr> blobs;
    for (const fs::path& path : paths.subspan(first, std::min(kBatch, paths.size() - first))) {
      blobs.push_back(open_blob(path));
    }
    std::vector<Container> pieces(blobs.size());
    team.for_each(blobs.size(), [&](size_t index, size_t /*member*/) {
      pieces[index] = read_pieces(blobs[index]);
    });
    for (size_t index = 0; index < blobs.size(); ++index) {
      in_context(blobs[index]->name(), [&] {
        for (auto& entry : pieces[index]) {
          in_context(entry.first, [&] { add_piece(entry.first, std::move(entry.second), all); });
        }
        check_tensor_count(all.size());
      });
    }
  }
  return {std::make_move_iterator(all.begin()), std::make_move_iterator(all.end())};
}

Container read_sharded_safetensors(const fs::path& index_path) {
  return read_indexed_files(index_path,
                            [](const BlobPtr& blob) { return read_safetensors(blob).tensors; });
}

Container read_indexed_files(const fs::path& index_path, Container (*read)(const BlobPtr& blob)) {
  const Json index = read_json_object(index_path);
  const auto files =
      in_context(index_path.string(), [&] { return parse_index(index, index_path.parent_path()); });
  Container all;
  for (const auto& [path, listed] : files) {
    if (!is_file(path)) {
      fail("{} is missing, but {} lists '{}' in it; copy or download it", path.string(),
           index_path.string(), *listed.begin());
    }
    Container found = read(open_blob(path));
    for (const std::string& name : listed) {
      if (!found.contains(name)) {
        fail("{} lacks the tensor '{}', which {} lists in it", path.string(), name,
             index_path.string());
      }
    }
    for (const auto& [name, tensor] : found) {
      if (!listed.contains(name)) {
        fail("{} holds the tensor '{}', which {} does not list in it", path.string(), name,
             index_path.string());
      }
    }
    all.merge(found);
  }
  return all;
}

int64_t SafetensorsEntry::bytes() const { return byte_size(dtype, shape); }

std::string safetensors_header(std::span<const SafetensorsEntry> entries, bool as_pieces) {
  std::map<std::string, std::string> metadata = {{"format", "pt"}};
  if (as_pieces) {
    Json origins = Json::object();
    for (const SafetensorsEntry& entry : entries) {
      origins[checked_name(entry.name)][std::string(kOriginKey)] =
          std::vector<int>(entry.shape.size());
    }
    metadata[std::string(kPiecesKey)] = origins.dump();
    metadata["DCP_VERSION"] = "1.0";
  }
  return safetensors_header_with(metadata, entries);
}

std::string safetensors_header_with(const std::map<std::string, std::string>& metadata,
                                    std::span<const SafetensorsEntry> entries) {
  std::string text = fmt::format(R"({{"{}":{})", kMetadataKey, Json(metadata).dump());
  std::set<std::string_view> names;
  int64_t offset = 0;
  for (const auto& [name, dtype, shape] : entries) {
    if (!names.insert(name).second) fail("the tensor '{}' would be written twice", name);
    const int64_t end = checked_add(offset, byte_size(dtype, shape));
    text += fmt::format(R"(,{}:{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})",
                        Json(checked_name(name)).dump(), info(dtype).safetensors,
                        stated_shape(dtype, shape), offset, end);
    offset = end;
  }
  text += '}';
  const int64_t size = round_up(kLengthSize + std::ssize(text), kPageSize) - kLengthSize;
  if (size > kMaxHeaderSize) {
    fail("{} tensors are too many for one safetensors file; use smaller shards", entries.size());
  }
  text.resize(static_cast<size_t>(size), ' ');
  std::string length;
  append_little_endian(length, text.size(), kLengthSize);
  return length + text;
}

std::string safetensors_index(std::span<const SafetensorsShard> shards) {
  Json table = Json::object();
  int64_t total = 0;
  for (const auto& [file, entries] : shards) {
    for (const auto& [name, dtype, shape] : entries) {
      if (!table.emplace(checked_name(name), checked_name(file)).second) {
        fail("the tensor '{}' would be written twice", name);
      }
      total = checked_add(total, byte_size(dtype, shape));
    }
  }
  return json_text({{"metadata", {{"total_size", total}}}, {"weight_map", std::move(table)}});
}

}  // namespace reloom

#include "save/sparse_disk.h"

#include <algorithm>
#include <map>
#include <optional>
#include <tuple>
#include <utility>

#include "base/json.h"
#include "base/text.h"
#include "publish/staged_file.h"
#include "save/changed_elements.h"
#include "save/release.h"

namespace reloom {
namespace {

using Metadata = std::map<std::string, std::string>;

constexpr const char* kSparseFormat = "sparse_disk/1";
// vLLM applies a file to whatever it holds, and ignores these keys.
constexpr const char* kBeforeKey = "reloom_before";
constexpr const char* kAfterKey = "reloom_after";

std::string name_of_version(int64_t version) {
  return fmt::format("patch-{:012}.safetensors", version);
}

std::optional<int64_t> version_named(const std::string& name) {
  const auto version = parse_count(name.substr(name.find('-') + 1, 12));
  return version && name == name_of_version(*version) ? version : std::nullopt;
}

Metadata metadata_of(const fs::path& path) { return read_safetensors(open_blob(path)).metadata; }

// One that was cut short holds nothing worth keeping, but cannot be told from any other file.
void require_replaceable(const fs::path& path) {
  if (!is_file(path)) return;
  try {
    if (metadata_of(path)["format"] == kSparseFormat) return;
  } catch (const SystemError&) {
    throw;
  } catch (const Error& error) {
    fail("{} exists and is no whole patch, so it is not replaced: {}", path.string(), error.what());
  }
  fail("{} exists and is no sparse_disk patch, so it is not replaced", path.string());
}

// Empty if there is no such version, or another program wrote it.
std::string stated_by(const fs::path& neighbour, const char* key) {
  return is_file(neighbour) ? metadata_of(neighbour)[key] : "";
}

// A server that replays the folder would take a gap in the chain without a word.
void check_chain(const fs::path& destination, const Metadata& own, const Checkpoint& before,
                 const Checkpoint& served, Runner& runner, std::vector<std::string>& notes) {
  const std::optional<int64_t> version = version_named(destination.filename().string());
  if (!version || *version == 0) {
    notes.push_back(fmt::format("warning: vLLM looks for names from {} on", name_of_version(1)));
    return;
  }
  const fs::path next = destination.parent_path() / name_of_version(*version + 1);
  const std::string expected = stated_by(next, kBeforeKey);
  if (!expected.empty() && expected != own.at(kAfterKey)) {
    fail("{} follows other weights than these; remove the later versions first", next.string());
  }
  const fs::path previous = destination.parent_path() / name_of_version(*version - 1);
  const std::string held = stated_by(previous, kAfterKey);
  if (!held.empty()) {
    if (held == own.at(kBeforeKey)) return;
    fail(
        "{} leaves the server with other weights than {}. OLD must be that patch's NEW, and --like "
        "the checkpoint that the server started from",
        previous.string(), before.path.string());
  }
  if (*version > 1) {
    notes.push_back(fmt::format(
        "warning: no {} of Reloom's lies beside it, so nothing shows that the server holds {}",
        previous.filename().string(), before.path.string()));
  } else if (served.source != before.source &&
             !find_changed_elements({served, before, served}, nullptr, runner).batches.empty()) {
    fail("before its first patch the server holds {}, from which {} differs; give that as OLD",
         served.path.string(), before.path.string());
  }
}

// The patches with one dtype of values and one of indices share two tensors.
struct SparseGroup {
  DType values = DType::kBF16;
  DType indices = DType::kI32;
  int64_t count = 0;
  // In the file's data, and then the next byte to write.
  int64_t values_at = 0;
  int64_t indices_at = 0;
};

class SparseFile {
 public:
  SparseFile(const std::vector<SafetensorsEntry>& tensors, const ChangedElements& found)
      : found_(found), group_of_(tensors.size()) {
    Json patches = Json::array();
    for (size_t index = 0; index < tensors.size(); ++index) {
      if (found.counts[index] == 0) continue;
      const SafetensorsEntry& tensor = tensors[index];
      group_of_[index] = group_for(tensor);
      groups_[group_of_[index]].count += found.counts[index];
      patches.push_back({{"name", tensor.name},
                         {"shape", tensor.shape},
                         {"group", group_of_[index]},
                         {"count", found.counts[index]}});
    }
    metadata_ = {{"format", kSparseFormat},
                 {"patches", patches.dump()},
                 {kBeforeKey, fmt::format("{:08x}", found.crc_before)},
                 {kAfterKey, fmt::format("{:08x}", found.crc_after)}};
    lay_out();
  }

  [[nodiscard]] const Metadata& metadata() const { return metadata_; }
  [[nodiscard]] int64_t size() const { return std::ssize(header_) + data_size_; }

  void write(const File& spool, const File& file, const Runner& runner) {
    file.write(0, std::as_bytes(std::span(header_)));
    std::vector<std::byte> bytes;
    for (const ChangedElements::Batch& batch : found_.batches) {
      SparseGroup& group = groups_[group_of_[batch.tensor]];
      const int64_t indices = batch.count * size_of(group.indices);
      const int64_t values = batch.count * size_of(group.values);
      bytes.resize(static_cast<size_t>(indices + values));
      spool.read(batch.spooled_at, bytes);
      file.write(std::ssize(header_) + group.indices_at, std::span(bytes).first(indices));
      file.write(std::ssize(header_) + group.values_at, std::span(bytes).last(values));
      group.indices_at += indices;
      group.values_at += values;
      runner.poll();
    }
  }

 private:
  size_t group_for(const SafetensorsEntry& tensor) {
    if (info(tensor.dtype).packed_bits > 0) {
      fail("tensor {} has changed, and sparse_disk cannot index values of {}", tensor.name,
           name_of(tensor.dtype));
    }
    const DType indices = index_dtype(tensor);
    for (size_t index = 0; index < groups_.size(); ++index) {
      if (groups_[index].values == tensor.dtype && groups_[index].indices == indices) return index;
    }
    groups_.push_back({tensor.dtype, indices});
    return groups_.size() - 1;
  }

  // The widest first, so that each is aligned.
  void lay_out() {
    std::vector<SafetensorsEntry> entries;
    for (const int64_t width : {8, 4, 2, 1}) {
      for (size_t index = 0; index < groups_.size(); ++index) {
        SparseGroup& group = groups_[index];
        for (const auto& [kind, dtype, at] :
             {std::tuple{"indices", group.indices, &group.indices_at},
              {"values", group.values, &group.values_at}}) {
          if (size_of(dtype) != width) continue;
          entries.push_back({fmt::format("{}.{}", index, kind), dtype, {group.count}});
          *at = std::exchange(data_size_, data_size_ + group.count * width);
        }
      }
    }
    header_ = safetensors_header_with(metadata_, entries);
  }

  const ChangedElements& found_;
  std::vector<size_t> group_of_;  // For each tensor that has changes.
  std::vector<SparseGroup> groups_;
  Metadata metadata_;
  std::string header_;
  int64_t data_size_ = 0;
};

}  // namespace

PatchReport write_sparse_disk(const Checkpoint& before, const Checkpoint& after,
                              const Checkpoint& served, const fs::path& path,
                              const DiffOptions& options, const RunOptions& run) {
  std::vector<fs::path> inputs;
  for (const Checkpoint* each : {&before, &after, &served}) {
    inputs.insert(inputs.end(), each->inputs.begin(), each->inputs.end());
  }
  require_replaceable(path);
  const fs::path destination = file_destination(path, options.overwrite, inputs);
  in_context("sparse_disk names the tensors that the server started from, in --like or else OLD",
             [&] { Release{served}; });
  const ServedPair pair(before, after, served);
  Runner runner(run);

  // The header states every count, so the changes wait in a file of their own.
  std::optional<StagedFile> staged;
  std::optional<PrivateFolder> folder;
  std::optional<File> spool;
  fs::path spool_path;
  if (!options.dry_run) {
    staged.emplace(destination, options.overwrite, options.fsync);
    spool_path = folder.emplace(destination.parent_path()).path() / "spool";
    spool = File::create(spool_path);
  }
  const ChangedElements found = find_changed_elements(pair, spool ? &*spool : nullptr, runner);
  SparseFile file(pair.tensors(), found);
  PatchReport report{.path = path, .bytes = file.size(), .notes = pair.notes()};
  int64_t whole = 0;
  for (size_t index = 0; const SafetensorsEntry& tensor : pair.tensors()) {
    const int64_t bytes = tensor.bytes();
    whole += bytes;
    report.values += bytes / size_of(tensor.dtype);
    report.changed += found.counts[index++];
  }
  if (report.bytes > whole) {
    report.notes.push_back(
        fmt::format("warning: so much has changed that the whole model, of {}, is smaller",
                    format_size(whole)));
  }
  check_chain(destination, file.metadata(), before, served, runner, report.notes);
  if (staged && spool) {
    spool->close();
    file.write(File::open(spool_path), staged->file(), runner);
    staged->publish();
  }
  return report;
}

}  // namespace reloom

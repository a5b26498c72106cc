#include "open/rank_steps.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "checkpoint/file_kinds.h"
#include "containers/bytes.h"
#include "containers/torch_file.h"
#include "containers/torch_ranks.h"
#include "open/rank_files.h"

namespace reloom {
namespace {

using pickle::Kind;
using pickle::Value;
using StepReader = std::optional<double> (*)(const TorchFile& file);

std::optional<double> schedulers_step(const TorchFile& file) {
  const Value scheduler = find_entry(file.root(), "lr_scheduler");
  const Value step = is_dict(scheduler) ? find_entry(scheduler, "last_epoch") : Value();
  if (step.kind != Kind::kInt) return std::nullopt;
  return static_cast<double>(step.integer);
}

// A parameter that had no gradient falls behind, so this is the highest of a few.
std::optional<double> optimizers_step(const TorchFile& file) {
  constexpr size_t kSampled = 8;
  std::vector<DictEntry> states = dict_entries(find_entry(file.root(), "state"));
  states.resize(std::min(states.size(), kSampled));
  std::optional<double> highest;
  for (const DictEntry& state : states) {
    const ContainerTensor step = file.tensor(find_entry(state.value, "step"));
    const Chunk& chunk = step.chunks.front();
    if (step.dtype != DType::kF32 || chunk.length != 4) return std::nullopt;
    const auto bits = little_endian(chunk.blob->read_string(chunk.offset, 4));
    highest = std::max<double>(highest.value_or(0),
                               std::bit_cast<float>(static_cast<std::uint32_t>(bits)));
  }
  return highest;
}

// False if fewer than two ranks state a step.
bool require_one_step(const Listing& listing, int64_t world_size, std::string_view kind,
                      StepReader read_step) {
  std::vector<std::pair<std::string, double>> stated;
  for (int64_t rank = 0; rank < world_size; ++rank) {
    const std::string name = RankFile{world_size, rank}.name(kind);
    if (!listing.has(name)) continue;
    try {
      const std::optional<double> step = read_step(TorchFile(open_blob(listing.folder / name)));
      if (step) stated.emplace_back(name, *step);
    } catch (const Error&) {
      continue;  // No weight depends on the file.
    }
  }
  for (const auto& [name, step] : stated) {
    if (step == stated.front().second) continue;
    fail(
        "{} holds ranks of different steps: {} is of step {}, but {} of step {}. Copy all ranks' "
        "files from one step",
        listing.folder.string(), stated.front().first, stated.front().second, name, step);
  }
  return stated.size() > 1;
}

// The same folder in the run's other steps, the nearest first.
std::vector<fs::path> in_other_steps(const fs::path& folder) {
  const fs::path real = fs::weakly_canonical(folder);
  const bool is_step = parse_step(real.filename().string()).has_value();
  const fs::path step_folder = is_step ? real : real.parent_path();
  const std::optional<Step> own = parse_step(step_folder.filename().string());
  if (!own) return {};
  std::vector<std::pair<int64_t, fs::path>> others;
  for (const std::string& name : list_folder(step_folder.parent_path())) {
    const std::optional<Step> step = parse_step(name);
    if (!step || step->kind != own->kind || step->number == own->number) continue;
    const fs::path other = step_folder.parent_path() / name;
    others.emplace_back(std::abs(step->number - own->number),
                        is_step ? other : other / real.filename());
  }
  std::ranges::sort(others);
  std::vector<fs::path> folders;
  folders.reserve(others.size());
  for (auto& [distance, other] : others) folders.push_back(std::move(other));
  return folders;
}

// An archive's directory ends with the CRC of an id that torch derives from all the other CRCs.
std::string ending_of(const fs::path& file) {
  const BlobPtr blob = open_blob(file);
  const int64_t size = std::min(blob->size(), kKiB);
  return blob->read_string(blob->size() - size, size);
}

std::optional<std::uint32_t> crc_of_part(const Container& parts, const std::string& name) {
  const auto found = parts.find(name);
  if (found == parts.end() || found->second.chunks.empty()) return std::nullopt;
  const std::optional<Checksum>& checksum = found->second.chunks.front().checksum;
  return checksum ? std::optional(checksum->crc) : std::nullopt;
}

// Training may leave a rank as it was, if it holds nothing of what is trained, or only rows of an
// embedding that no token chose. It cannot while several tensors of which it has a part change.
bool must_have_changed(const fs::path& folder, const fs::path& other, const RankFile& same,
                       const RankFile& changed) {
  constexpr int kSeveral = 3;
  const auto parts = [](const fs::path& place, const RankFile& file) {
    return read_torch_rank(open_blob(place / file.name()), file.rank);
  };
  const Container here = parts(folder, changed);
  const Container there = parts(other, changed);
  const Container still = parts(folder, same);
  return std::ranges::count_if(still, [&](const auto& entry) {
           return !entry.second.chunks.empty() &&
                  crc_of_part(here, entry.first) != crc_of_part(there, entry.first);
         }) >= kSeveral;
}

// A rank whose file is the same in both folders, though training changed the others.
std::optional<RankFile> find_shared_rank(const fs::path& folder, const fs::path& other,
                                         const std::vector<std::string>& endings) {
  std::optional<RankFile> same;
  std::optional<RankFile> changed;
  try {
    for (size_t rank = 0; rank < endings.size(); ++rank) {
      const RankFile file{std::ssize(endings), static_cast<int64_t>(rank)};
      if (!is_file(other / file.name())) continue;
      std::optional<RankFile>& first =
          ending_of(other / file.name()) == endings[rank] ? same : changed;
      if (!first) first = file;
    }
    if (same && changed && must_have_changed(folder, other, *same, *changed)) return same;
  } catch (const Error&) {
    return std::nullopt;  // The other step may be unfinished.
  }
  return std::nullopt;
}

void refuse_file_of_two_steps(const fs::path& folder, int64_t world_size) {
  constexpr int64_t kMostFilesCompared = 2048;
  std::vector<fs::path> others = in_other_steps(folder);
  if (others.empty()) return;
  const auto affordable =
      static_cast<size_t>(std::max<int64_t>(kMostFilesCompared / world_size, 2));
  others.resize(std::min(others.size(), affordable));
  std::vector<std::string> endings;
  endings.reserve(static_cast<size_t>(world_size));
  for (int64_t rank = 0; rank < world_size; ++rank) {
    endings.push_back(ending_of(folder / RankFile{world_size, rank}.name()));
  }
  for (const fs::path& other : others) {
    const std::optional<RankFile> file = find_shared_rank(folder, other, endings);
    if (!file) continue;
    fail(
        "{} is the same file in {} and {}, though other ranks' weights differ, so one of the two "
        "holds ranks of different steps. Restore that file or, if it is the other step that is "
        "mixed, move that step out of the run",
        file->name(), folder.string(), other.string());
  }
}

}  // namespace

void refuse_ranks_of_other_steps(const Listing& listing, int64_t world_size) {
  if (world_size == 1) return;
  const FileStamps unrecorded;
  // An optimizer's pickle takes longer to parse than the model's.
  if (!require_one_step(listing, world_size, "extra_state", schedulers_step)) {
    require_one_step(listing, world_size, "optim", optimizers_step);
  }
  refuse_file_of_two_steps(listing.folder, world_size);
}

}  // namespace reloom

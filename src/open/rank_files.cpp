#include "open/rank_files.h"

#include <algorithm>
#include <map>
#include <set>
#include <vector>

#include "base/text.h"
#include "checkpoint/file_kinds.h"
#include "checkpoint/folder.h"
#include "containers/torch_file.h"
#include "containers/torch_ranks.h"
#include "open/rank_steps.h"

namespace reloom {
namespace {

constexpr int64_t kMostRankFiles = 1 << 16;

// The ranks that have a file, by world size.
std::map<int64_t, std::set<int64_t>> ranks_in(const Listing& listing) {
  std::map<int64_t, std::set<int64_t>> worlds;
  for (const std::string& name : listing.names) {
    if (const auto file = parse_rank_file(name)) worlds[file->world_size].insert(file->rank);
  }
  return worlds;
}

bool holds_rank_files(const Listing& listing) {
  return std::ranges::any_of(
      listing.names, [](const std::string& name) { return parse_rank_file(name).has_value(); });
}

std::string lack_of_rank_files(const Listing& listing) {
  const auto worlds = ranks_in(listing);
  // Those are errors, and no reason to take an earlier step.
  if (worlds.size() != 1 || worlds.begin()->first > kMostRankFiles) return "";
  const auto& [world_size, ranks] = *worlds.begin();
  std::vector<int64_t> missing;
  for (int64_t rank = 0; rank < world_size; ++rank) {
    if (!ranks.contains(rank)) missing.push_back(rank);
  }
  if (!missing.empty()) {
    return fmt::format("it lacks the file of rank {} of {}, such as {}", list_ranges(missing),
                       world_size, RankFile{world_size, missing.front()}.name());
  }
  const FileStamps unrecorded;
  for (int64_t rank = 0; rank < world_size; ++rank) {
    const std::string name = RankFile{world_size, rank}.name();
    if (is_cut_short(*open_blob(listing.folder / name))) return name + " is truncated";
  }
  return "";
}

int64_t world_size_of(const Listing& listing) {
  const auto worlds = ranks_in(listing);
  const auto& [world_size, ranks] = *worlds.begin();
  if (worlds.size() > 1) {
    fail(
        "{} holds the rank files of two saves, with the world sizes {} and {}. Remove the stale "
        "ones",
        listing.folder.string(), world_size, worlds.rbegin()->first);
  }
  if (world_size > kMostRankFiles) {
    fail("{} has more ranks than the limit of {}", listing.folder.string(), kMostRankFiles);
  }
  if (*ranks.rbegin() >= world_size) {
    fail("{} holds {}, but a world of {} has no such rank", listing.folder.string(),
         RankFile{world_size, *ranks.rbegin()}.name(), world_size);
  }
  return world_size;
}

Container read_ranks_model(const Listing& listing, Checkpoint& checkpoint) {
  Container container = read_rank_files(listing);
  const int64_t world_size = world_size_of(listing);
  checkpoint.details["ranks"] = std::to_string(world_size);
  // A replica's file has no chunk, and must not be overwritten either.
  for (int64_t rank = 0; rank < world_size; ++rank) {
    checkpoint.inputs.push_back(fs::absolute(listing.folder / RankFile{world_size, rank}.name()));
  }
  if (const auto count = std::ranges::count_if(listing.names, is_progress); count > 0) {
    checkpoint.set_aside["trainer state"] = count;
  }
  return container;
}

}  // namespace

const SaveForm kRankFilesForm = {"fsdp", "torch.save for each rank", holds_rank_files,
                                 lack_of_rank_files, read_ranks_model};

std::string RankFile::name(std::string_view kind) const {
  return fmt::format("{}_world_size_{}_rank_{}.pt", kind, world_size, rank);
}

std::optional<RankFile> parse_rank_file(std::string_view name) {
  const size_t middle = name.find("_rank_");
  if (middle == std::string_view::npos || !name.ends_with(".pt")) return std::nullopt;
  const auto world_size = numbered(name.substr(0, middle), "model_world_size_");
  const auto rank = numbered(name.substr(middle, name.size() - middle - 3), "_rank_");
  if (!world_size || !rank) return std::nullopt;
  const RankFile file{*world_size, *rank};
  return file.name() == name ? std::optional(file) : std::nullopt;
}

Container read_rank_files(const Listing& listing) {
  const int64_t world_size = world_size_of(listing);
  refuse_ranks_of_other_steps(listing, world_size);
  return read_torch_ranks(world_size, [&](int64_t rank) {
    return open_blob(listing.folder / RankFile{world_size, rank}.name());
  });
}

}  // namespace reloom

#include "open/torch_saves.h"

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/json.h"
#include "base/text.h"
#include "checkpoint/folder.h"
#include "containers/safetensors.h"
#include "containers/torch_file.h"
#include "containers/torch_search.h"
#include "open/rank_files.h"

namespace reloom {
namespace {

constexpr std::string_view kWholeBin = "pytorch_model.bin";
constexpr std::string_view kBinIndex = "pytorch_model.bin.index.json";
constexpr std::string_view kGatheredBin = "pytorch_model_fsdp.bin";

// The N of "pytorch_model-00001-of-N.bin".
std::optional<int64_t> bin_shard_count(std::string_view name) {
  const size_t of = name.find("-of-");
  if (of == std::string_view::npos || !name.ends_with(".bin")) return std::nullopt;
  name.remove_suffix(4);
  return numbered(name.substr(0, of), "pytorch_model-") ? numbered(name.substr(of), "-of-")
                                                        : std::nullopt;
}

bool is_bin_of_model(const std::string& name) {
  return name == kWholeBin || name == kGatheredBin || bin_shard_count(name);
}

bool holds_bin(const Listing& listing) {
  return listing.has(kBinIndex) || std::ranges::any_of(listing.names, is_bin_of_model);
}

std::vector<std::string> files_in_index(const fs::path& folder) {
  std::vector<std::string> files;
  const Json index = read_json_object(folder / kBinIndex);
  if (const Json* table = find_value(index, "weight_map")) {
    for (const Json& file : *table) {
      if (file.is_string()) files.push_back(file.get<std::string>());
    }
  }
  std::ranges::sort(files);
  files.erase(std::unique(files.begin(), files.end()), files.end());
  return files;
}

// Shards tell by their names how many they are.
std::vector<std::string> numbered_shards(const Listing& listing) {
  constexpr int64_t kMostShards = 99'999;
  int64_t count = 0;
  for (const std::string& name : listing.names) {
    const int64_t stated = bin_shard_count(name).value_or(count);
    if (count != 0 && stated != count) {
      fail("{} holds two sets of shards, of {} and of {} files, and no {}. Remove the stale ones",
           listing.folder.string(), count, stated, kBinIndex);
    }
    count = stated;
  }
  std::vector<std::string> files;
  for (int64_t number = 1; number <= std::min(count, kMostShards); ++number) {
    files.push_back(fmt::format("pytorch_model-{:05}-of-{:05}.bin", number, count));
  }
  return files;
}

struct BinFiles {
  std::vector<std::string> names;
  bool indexed = false;
};

BinFiles choose_bin_files(const Listing& listing) {
  const std::string_view whole = listing.has(kWholeBin) ? kWholeBin : kGatheredBin;
  const bool indexed = listing.has(kBinIndex);
  BinFiles shards{indexed ? files_in_index(listing.folder) : numbered_shards(listing), indexed};
  if (!listing.has(whole)) return shards;
  // An index is left behind when one whole file replaces its shards.
  if (std::ranges::none_of(shards.names, [&](const std::string& name) {
        return is_present(path_inside(listing.folder, name));
      })) {
    return {{std::string(whole)}};
  }
  if (whole == kWholeBin && !std::ranges::binary_search(shards.names, kWholeBin)) {
    fail("{} holds two sets of weights: {}, and shards such as {}. Remove the stale one",
         listing.folder.string(), kWholeBin, shards.names.front());
  }
  return shards;
}

std::string lack_of_bin(const Listing& listing) {
  const FileStamps unrecorded;
  for (const std::string& name : choose_bin_files(listing).names) {
    const fs::path file = path_inside(listing.folder, name);
    if (!is_present(file)) return printable("it lacks " + name);
    if (is_cut_short(*open_blob(file))) return printable(name + " is truncated");
  }
  return "";
}

Container read_whole_save(const fs::path& file, Checkpoint& checkpoint) {
  FoundStateDict found = find_state_dict(open_blob(file));
  if (found.others > 0) checkpoint.set_aside["trainer state"] = found.others;
  if (!found.place.empty()) {
    checkpoint.notes.push_back(printable(
        fmt::format("the weights are those under '{}' in {}", found.place, file.string())));
  }
  return std::move(found.tensors);
}

Container read_bin(const Listing& listing, Checkpoint& checkpoint) {
  const auto [names, indexed] = choose_bin_files(listing);
  if (indexed) return read_torch_save(listing.folder / kBinIndex, checkpoint);
  if (names.size() == 1) return read_whole_save(listing.folder / names.front(), checkpoint);
  Container all;
  for (const std::string& name : names) {
    Container shard = read_torch_state_dict(open_blob(listing.folder / name));
    all.merge(shard);
    if (shard.empty()) continue;
    fail("{} holds the tensor {}, as an earlier shard does; they are of different saves",
         (listing.folder / name).string(), shard.begin()->first);
  }
  return all;
}

// Of verl, transformers, Megatron or DeepSpeed.
bool is_one_of_several(std::string_view name) {
  return parse_rank_file(name) || bin_shard_count(name).value_or(1) > 1 ||
         name == "model_optim_rng.pt" || name.find("mp_rank_") != std::string_view::npos;
}

}  // namespace

const SaveForm kTorchBinForm = {"hf", "torch.save", holds_bin, lack_of_bin, read_bin};

bool has_fetched_bin(const fs::path& folder) {
  return std::ranges::any_of(list_folder(folder), [&](const std::string& name) {
    return is_bin_of_model(name) && !is_lfs_pointer(folder / name);
  });
}

std::vector<std::string> names_in_bin(const fs::path& folder) {
  std::vector<std::string> names;
  if (const fs::path whole = folder / kWholeBin; is_file(whole) && !is_lfs_pointer(whole)) {
    for (const auto& [name, tensor] : find_state_dict(open_blob(whole)).tensors) {
      names.push_back(name);
    }
  } else if (is_present(folder / kBinIndex)) {
    const Json files = read_json_object(folder / kBinIndex).value("weight_map", Json::object());
    for (const auto& item : files.items()) names.push_back(item.key());
  }
  return names;
}

bool is_torch_save(const fs::path& file) {
  const FileStamps unrecorded;
  return file.filename() == kBinIndex || starts_as_torch_file(*open_blob(file));
}

Container read_torch_save(const fs::path& file, Checkpoint& checkpoint) {
  if (file.filename() == kBinIndex) {
    checkpoint.inputs.push_back(fs::absolute(file));
    return read_indexed_files(file, read_torch_state_dict);
  }
  if (is_one_of_several(file.filename().string())) {
    fail("{} is one file of a save that has several; give the save's folder", file.string());
  }
  return read_whole_save(file, checkpoint);
}

}  // namespace reloom

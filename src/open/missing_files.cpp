#include "open/missing_files.h"

#include <algorithm>
#include <initializer_list>
#include <map>
#include <optional>
#include <set>

#include "base/text.h"
#include "checkpoint/folder.h"
#include "containers/safetensors.h"
#include "models/carried.h"
#include "models/tensor_names.h"
#include "open/carried_names.h"
#include "open/unindexed.h"

namespace reloom {
namespace {

constexpr std::string_view kDigits = "0123456789";

// The I and N of a name with "I-of-N" in it.
std::optional<std::pair<int64_t, int64_t>> place_in_series(std::string_view name) {
  constexpr std::string_view kOf = "-of-";
  const size_t of = name.rfind(kOf);
  if (of == std::string_view::npos) return std::nullopt;
  const std::string_view before = name.substr(0, of);
  const std::string_view after = name.substr(of + kOf.size());
  const auto number = parse_count(before.substr(before.find_last_not_of(kDigits) + 1));
  const auto count = parse_count(after.substr(0, after.find_first_not_of(kDigits)));
  if (!number || !count) return std::nullopt;
  return std::pair(*number, *count);
}

std::optional<int64_t> first_absent(const std::set<int64_t>& numbers, int64_t last) {
  for (int64_t number = 1; number <= last; ++number) {
    if (!numbers.contains(number)) return number;
  }
  return std::nullopt;
}

// What the numbers in these names show may be missing, as a clause. A series with a file 0 ends at
// N or just before, and its names do not tell which.
std::string gap_in_series(const std::set<std::string>& names) {
  std::map<int64_t, std::set<int64_t>> series;
  for (const std::string& name : names) {
    if (const auto place = place_in_series(name)) series[place->second].insert(place->first);
  }
  for (const auto& [count, numbers] : series) {
    if (const auto absent = first_absent(numbers, count)) {
      return fmt::format("file {} of {} is missing", *absent, count);
    }
  }
  return "";
}

// With the other files of their series, which may hold no tensor and so be in no index.
std::set<std::string> with_series_in(const fs::path& folder, std::set<std::string> names) {
  std::set<std::string> series;
  for (const std::string& name : names) series.insert(series_of(name));
  for (const std::string& name : list_folder(folder)) {
    if (series.contains(series_of(name))) names.insert(name);
  }
  return names;
}

std::optional<int64_t> stated_bytes(const fs::path& folder) {
  if (!is_present(folder / kIndexFile)) return std::nullopt;
  const Json index = read_json_object(folder / kIndexFile);
  const Json* metadata = find_value(index, "metadata");
  return metadata == nullptr ? std::nullopt : optional_value<int64_t>(*metadata, "total_size");
}

std::string file_of(const Chunk& chunk) { return fs::path(chunk.blob->name()).filename(); }

std::optional<int64_t> stated_size(const Json& config, std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    const Json* value = find_value(text_config(config), key);
    if (value != nullptr && value->is_number_integer()) return value->get<int64_t>();
  }
  return std::nullopt;
}

bool is_table_of_tokens(std::string_view name) {
  return is_embedding_name(name) || name.ends_with(kHeadName);
}

// Whether the config gives its first axis, and it has that size.
bool has_stated_rows(const Container::value_type& entry, const Json& config) {
  const auto& [name, tensor] = entry;
  if (tensor.shape.empty()) return false;
  if (is_table_of_tokens(name)) return tensor.shape[0] == stated_size(config, {"vocab_size"});
  return (name == "model.norm.weight" || name.ends_with("language_model.norm.weight")) &&
         tensor.shape[0] == stated_size(config, {"hidden_size"});
}

// Judges the ranks' files by their names, the cuts in their tensors, and the few sizes that nearly
// every config gives. Each doubt is a clause, or empty.
class Ranks {
 public:
  Ranks(const fs::path& folder, const Container& container, const Json& config)
      : container_(container), config_(config) {
    for (const std::string& name : list_folder(folder)) {
      if (!is_rank_shard(name)) continue;
      names_.insert(name);
      files_[rank_in(name)].insert(name.substr(name.find('-', kPrefix.size()) + 1));
    }
  }

  // `listed`: the tensors' names are known to be complete.
  [[nodiscard]] std::string doubt(bool listed) {
    std::set<int64_t> ranks;
    for (const auto& [rank, files] : files_) ranks.insert(rank);
    if (const auto absent = first_absent(ranks, last_rank())) {
      return fmt::format("rank {} has no file", *absent);
    }
    for (const std::string& doubt : {gap_in_series(names_), unlike_files(), too_few_experts()}) {
      if (!doubt.empty()) return doubt;
    }
    // Replicas take turns to write each tensor, so what is left without one's files looks whole.
    if (!listed) return fmt::format("there is no {} to list the tensors", kAutomodelFileMap);
    const bool ends =
        ranks.size() == 1 ? is_uncut() : std::ranges::any_of(container_, [&](const auto& entry) {
          return ends_at_last_rank(entry);
        });
    return ends ? "" : fmt::format("nothing shows that rank {} is the last", last_rank());
  }

 private:
  static constexpr std::string_view kPrefix = "shard-";

  static int64_t rank_in(std::string_view name) {
    return numbered(name.substr(0, name.find('-', kPrefix.size())), kPrefix).value_or(0);
  }
  [[nodiscard]] int64_t last_rank() const { return files_.rbegin()->first; }

  int64_t rank_of(const Chunk& chunk) {
    const auto [entry, is_new] = ranks_.try_emplace(chunk.blob.get());
    if (is_new) entry->second = rank_in(file_of(chunk));
    return entry->second;
  }

  // Ranks that share one tensor share the others too, and so write the same files.
  std::string unlike_files() {
    std::set<std::pair<int64_t, int64_t>> peers;
    for (const auto& [name, tensor] : container_) {
      for (const Chunk& chunk : tensor.chunks)
        peers.emplace(rank_of(tensor.chunks[0]), rank_of(chunk));
    }
    for (const auto& [first, second] : peers) {
      if (files_[first] != files_[second]) {
        return fmt::format("ranks {} and {} share tensors, but not the same files", first, second);
      }
    }
    return "";
  }

  // Experts are spread over ranks of their own.
  [[nodiscard]] std::string too_few_experts() const {
    constexpr std::string_view kExperts = ".experts.";
    int64_t found = 0;
    for (const auto& [name, tensor] : container_) {
      const size_t at = name.find(kExperts);
      const std::string_view rest =
          at == std::string::npos ? "" : std::string_view{name}.substr(at + kExperts.size());
      if (const auto expert = parse_count(rest.substr(0, rest.find('.')))) {
        found = std::max(found, checked_add(*expert, 1));
      } else if (tensor.shape.size() == 3 &&
                 (!rest.empty() || name.find("moe.") != std::string::npos)) {
        found = std::max(found, tensor.shape[0]);
      }
    }
    const auto stated = stated_size(
        config_, {"n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"});
    if (found == 0 || found >= stated) return "";
    return fmt::format("it has {} experts, but the config gives {}", found, stated.value_or(0));
  }

  // torch gives each rank ceil(rows / ranks) rows. So a tensor shows the last rank if it is whole,
  // ends there, and would have been cut smaller among more ranks.
  bool ends_at_last_rank(const Container::value_type& entry) {
    const ContainerTensor& tensor = entry.second;
    if (tensor.chunks.size() < 2 || tensor.shape.empty()) return false;
    const Chunk& last = tensor.chunks.back();
    const int64_t rows = tensor.shape[0];
    const int64_t share = tensor.chunks.front().box.shape[0];
    return last.box.origin[0] > 0 && last.box.origin[0] + last.box.shape[0] == rows &&
           rank_of(last) == last_rank() && ceil_div(rows, ceil_div(rows, share) + 1) < share &&
           (last.box.shape[0] < share || has_stated_rows(entry, config_));
  }

  // FSDP would have cut the embedding, and tensor parallelism an MLP.
  [[nodiscard]] bool is_uncut() const {
    const auto is_whole_mlp = [&](const Container::value_type& entry) {
      const auto& [name, tensor] = entry;
      const bool routed = name.find(".experts.") != std::string::npos;
      return name.ends_with(".down_proj.weight") && tensor.shape.size() == 2 &&
             name.find("vis") == std::string::npos && name.find("shared") == std::string::npos &&
             tensor.shape[1] ==
                 stated_size(config_, {routed ? "moe_intermediate_size" : "", "intermediate_size"});
    };
    return std::ranges::any_of(container_, is_whole_mlp) &&
           std::ranges::any_of(container_,
                               [&](const auto& entry) { return has_stated_rows(entry, config_); });
  }

  const Container& container_;
  const Json& config_;
  std::set<std::string> names_;
  std::map<int64_t, std::set<std::string>> files_;  // By rank, and without it in their names.
  std::map<const Blob*, int64_t> ranks_;
};

// False if there is no such list.
bool has_listed_names(const fs::path& folder, const Container& container, const Json& config) {
  const fs::path list = folder / kAutomodelSettingsFolder / kAutomodelFileMap;
  if (!is_present(list)) return false;
  const Json files = read_json_object(list);
  std::vector<std::string> missing;
  for (const auto& item : files.items()) {
    const bool tied = item.key() == kHeadName && ties_head(config);
    if (!tied && !container.contains(item.key())) missing.push_back(item.key());
  }
  if (missing.empty()) return !files.empty();
  fail("{} lacks {}, which {} lists. A rank's file is missing", folder.string(), list_some(missing),
       list.string());
}

// How the tensors differ from those of a whole copy, as a clause. Training may add tokens.
std::string difference(const Container& ours, const Checkpoint& whole, const Json& config,
                       bool listed) {
  const Container& theirs = whole.source->container();
  const std::string place = whole.path.string();
  for (const auto& entry : ours) {
    const auto& [name, tensor] = entry;
    const auto other = theirs.find(name);
    const bool known = other != theirs.end();
    if (known && other->second.shape == tensor.shape) continue;
    if (is_table_of_tokens(name) && has_stated_rows(entry, config)) continue;
    if (!known) return fmt::format("{} has no {}", place, name);
    return fmt::format("the pieces of {} reach {}, but it is {} in {}", name,
                       to_string(tensor.shape), to_string(other->second.shape), place);
  }
  for (const auto& [name, tensor] : theirs) {
    if (!listed && !ours.contains(name)) return fmt::format("it lacks {} of {}", name, place);
  }
  return "";
}

// transformers renames and fuses some tensors in memory, which keeps the number of their values.
// Tables of tokens are counted apart, since training may add tokens or store a tied head.
bool holds_as_much(const Container& ours, const Container& theirs, const Json& config) {
  struct Tally {
    int64_t values = 0;
    int64_t embeddings = 0;
    int64_t heads = 0;
    bool all_tokens = true;
  };
  const auto tally = [&](const Container& container) {
    Tally found;
    for (const auto& entry : container) {
      const Dims& shape = entry.second.shape;
      if (!is_table_of_tokens(entry.first) || shape.size() != 2) {
        for (const Chunk& chunk : entry.second.chunks) found.values += volume(chunk.box.shape);
        continue;
      }
      (is_embedding_name(entry.first) ? found.embeddings : found.heads) += shape[1];
      found.all_tokens &= has_stated_rows(entry, config);
    }
    return found;
  };
  const Tally saved = tally(ours);
  const Tally whole = tally(theirs);
  return saved.all_tokens && saved.values == whole.values && saved.embeddings == whole.embeddings &&
         (saved.heads == whole.heads || ties_head(config));
}

}  // namespace

void require_every_shard(const fs::path& folder, const Container& container) {
  std::set<const Blob*> blobs;
  std::set<std::string> files;
  int64_t bytes = 0;
  for (const auto& [name, tensor] : container) {
    if (blobs.insert(tensor.chunks[0].blob.get()).second) files.insert(file_of(tensor.chunks[0]));
    bytes += tensor.chunks[0].length;
  }
  // Unless told that several ranks save, torch has them all write the same files.
  if (!container.empty() &&
      read_safetensors(container.begin()->second.chunks[0].blob).may_hold_pieces() &&
      stated_bytes(folder) != bytes) {
    fail(
        "{} may hold one rank's pieces only: torch's distributed checkpoint wrote it, and no {} "
        "gives its size as the total. Save with save_distributed=True, and give all ranks' files",
        folder.string(), kIndexFile);
  }
  const std::string gap = gap_in_series(with_series_in(folder, files));
  if (!is_present(folder / kIndexFile)) {
    if (!gap.empty()) fail("{}: {}; copy or download it", folder.string(), gap);
    const auto unnumbered = std::ranges::find_if(files, [](const std::string& name) {
      return name != kSingleWeightsFile && !name.starts_with("value_head.") &&
             !place_in_series(name);
    });
    if (unnumbered == files.end()) return;
    fail(
        "{} has no {}, and nothing in the name {} shows that no other file is missing. Add the "
        "index or, if that file is the whole model, name it {}",
        folder.string(), kIndexFile, *unnumbered, kSingleWeightsFile);
  }
  // Releases' totals are often wrong, so one counts only where the numbers raise a doubt.
  if (gap.empty() || stated_bytes(folder) == bytes) return;
  fail("{}: {} from {}. If the model is whole without it, set metadata.total_size there to {}",
       folder.string(), gap, kIndexFile, bytes);
}

void require_every_rank(const fs::path& folder, const Container& container, const Json& config,
                        const Supplied& supplied) {
  const bool listed = has_listed_names(folder, container, config);
  std::string doubt = Ranks(folder, container, config).doubt(listed);
  if (doubt.empty()) return;
  std::optional<Checkpoint> whole;
  if (const fs::path copy = folder / kConsolidatedFolder; is_safetensors_folder(copy)) {
    Supplied itself;
    itself.carry = true;
    whole = open_safetensors_folder(copy, itself, true);
  } else if (supplied.base) {
    whole = supplied.base();
  }
  if (whole) {
    const std::string differs = difference(container, *whole, config, listed);
    if (differs.empty() || holds_as_much(container, whole->source->container(), config)) return;
    doubt += ", and " + differs;
  }
  fail(
      "{} may lack a rank's files: {}. A carried model's config gives no shapes to check by. Copy "
      "the missing files or, if there are none, give --config a folder that has this model's "
      "weights, such as the one that training started from",
      folder.string(), doubt);
}

}  // namespace reloom

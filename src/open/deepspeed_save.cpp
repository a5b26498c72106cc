#include "open/deepspeed_save.h"

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "base/blob.h"
#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "open/carrying.h"
#include "open/deepspeed_copies.h"
#include "open/deepspeed_files.h"
#include "open/deepspeed_flat.h"
#include "open/deepspeed_states.h"

namespace reloom::deepspeed {
namespace {

constexpr size_t kMostStripes = size_t{1} << 22;
constexpr const char* kFrozenDetail = "frozen tensors";

// Holds each file's marks against those of the first that had them.
class OneSave {
 public:
  void admit(const std::string& file, const Marks& marks) {
    std::vector<std::string> differences;
    for (const auto& [what, value] : marks) {
      const auto& [first_file, first] = seen_.try_emplace(what, file, value).first->second;
      if (first == value) continue;
      differences.push_back(
          fmt::format("{} is {} in {}, but {} in {}", what, first, first_file, value, file));
    }
    if (differences.empty()) return;
    fail("the ranks' files are of different steps or runs: {}", join(differences, "; "));
  }

 private:
  std::map<std::string, std::pair<std::string, std::string>> seen_;
};

void check_stripe_count(size_t each, size_t ranks) {
  if (each * ranks <= kMostStripes) return;
  fail("the ranks hold more partitions or frozen pieces than the limit of {}", kMostStripes);
}

void check_ranks(const RankFiles& files, int64_t ranks) {
  if (std::ssize(files) == ranks && files.rbegin()->first == ranks - 1) return;
  fail(
      "{} ranks saved this step, but there are {} files such as {}. The others are of a different "
      "run; move them away",
      ranks, files.size(), files.rbegin()->second);
}

// Activation checkpointing's wrapper hides itself in the state dict, but not in these names.
void use_state_dicts_name(const Container& module, std::string& name) {
  constexpr std::string_view kWrapper = "_checkpoint_wrapped_module.";
  if (module.contains(name)) return;
  for (size_t at = name.find(kWrapper); at != std::string::npos; at = name.find(kWrapper, at)) {
    name.erase(at, kWrapper.size());
  }
}

Container under_state_dicts_names(Container&& tensors, const Container& module) {
  Container renamed;
  for (auto& [old_name, tensor] : tensors) {
    std::string name = old_name;
    use_state_dicts_name(module, name);
    if (!renamed.emplace(name, std::move(tensor)).second) fail("tensor {} is listed twice", name);
  }
  return renamed;
}

// As zero_to_fp32 does, so that a loader which takes one dtype for all does not round the masters.
void widen_beside_masters(Container& weights) {
  if (holds_codes(weights)) return;
  for (auto& [name, tensor] : weights) {
    if (tensor.dtype == DType::kBF16 || tensor.dtype == DType::kF16) {
      tensor.computed_from = Format{DType::kF32};
    }
  }
}

bool has_dtype(const Container& tensors, DType dtype) {
  return std::ranges::any_of(tensors,
                             [&](const auto& entry) { return entry.second.dtype == dtype; });
}

class Reader {
 public:
  Reader(const Listing& listing, Checkpoint& checkpoint)
      : folder_(listing.folder), files_(listing), checkpoint_(checkpoint) {}

  Container read() {
    if (!files_.refusal.empty()) fail("{}: {}", folder_.string(), files_.refusal);
    const bool placeholders = files_.whole_model.empty();
    const std::string& first = placeholders ? files_.rank_models.at(0) : files_.whole_model;
    model_ = read_model_states(open(first), files_.numbers_model_ranks);
    save_.admit(first, model_.own.marks);
    const Container masters = files_.optimizers.empty() ? unnamed_masters() : zero_masters();
    Container weights = placeholders ? fill_placeholders(masters) : replace_copies(masters);
    if (has_dtype(masters, DType::kF32)) widen_beside_masters(weights);
    if (model_.lists_frozen ? model_.omits_frozen_list : model_.has_emptied_module)
      checkpoint_.details[kFrozenDetail] = "excluded";
    if (model_.has_optimizer || !files_.optimizers.empty())
      checkpoint_.set_aside["trainer state"]++;
    return weights;
  }

 private:
  BlobPtr open(const std::string& name) {
    checkpoint_.inputs.push_back(fs::absolute(folder_ / name));
    return open_blob(folder_ / name);
  }

  Container unnamed_masters() {
    size_t unpaired = 0;
    Container masters = pair_masters(model_, unpaired);
    if (unpaired > 0) {
      checkpoint_.notes.push_back(fmt::format(
          "warning: {} of the optimizer's {} master weights cannot be told apart by their values, "
          "and DeepSpeed names none without ZeRO; the model's rounded copies stand in for them",
          unpaired, model_.masters.size()));
    } else if (model_.trained &&
               (has_dtype(model_.module, DType::kBF16) || has_dtype(model_.module, DType::kF16))) {
      checkpoint_.notes.emplace_back(
          "warning: the *_optim_states.pt with the master weights are missing, so these are the "
          "model's rounded copies");
    }
    return masters;
  }

  // Gives the first rank's states, less its partitions.
  OptimizerStates read_partitions(std::vector<Partitions>& groups) {
    OptimizerStates first;
    for (const auto& [rank, name] : files_.optimizers) {
      OptimizerStates states = read_optimizer_states(open(name));
      save_.admit(name, states.marks);
      check_stripe_count(states.partitions.size(), files_.optimizers.size());
      groups.resize(states.partitions.size());
      for (size_t index = 0; index < groups.size(); ++index) {
        groups[index].add(states.partitions[index]);
      }
      if (rank == 0) first = std::move(states);
    }
    check_ranks(files_.optimizers, first.ranks);
    return first;
  }

  Container zero_masters() {
    std::vector<Partitions> groups;
    const OptimizerStates first = read_partitions(groups);
    if (!model_.trained || first.cuts_each_tensor != files_.whole_model.empty()) {
      fail(
          "{}: the model's files and the optimizer's are of different stages of ZeRO, and so of "
          "different runs",
          folder_.string());
    }
    model_.lists_frozen |= first.lists_frozen;
    checkpoint_.details["ranks"] = std::to_string(first.ranks);
    // A run may resume with a new optimizer, so only copies could prove this a fault.
    if (first.cuts_each_tensor && first.updates && first.updates < model_.updates) {
      checkpoint_.notes.push_back(fmt::format(
          "warning: the weights are those after the optimizer's step {}, but the model's files "
          "count {}. That is right only if the run was resumed with a new optimizer",
          first.updates.value_or(0), model_.updates.value_or(0)));
    }
    return under_state_dicts_names(
        first.cuts_each_tensor
            ? cut_striped_groups(*model_.trained, std::move(groups))
            : cut_joined_groups(*model_.trained, std::move(groups), first.paddings),
        model_.module);
  }

  // To `weights`, each alias of a tensor in `sources`.
  void add_aliases(const Container& sources, Container& weights) const {
    for (auto [alias, source] : model_.shared) {
      use_state_dicts_name(model_.module, alias);
      use_state_dicts_name(model_.module, source);
      const auto found = sources.find(source);
      // DeepSpeed compares addresses, which all empty tensors share.
      if (found != sources.end() && volume(found->second.shape) > 0 && !sources.contains(alias)) {
        weights[alias] = found->second;
      }
    }
  }

  // Up to ZeRO-2 the state dict is whole, with what is frozen or in no optimizer.
  Container replace_copies(const Container& masters) {
    if (!files_.optimizers.empty()) check_rounded_copies(masters, model_.module);
    const auto place_of = [](const ContainerTensor& tensor) {
      const Chunk& chunk = tensor.chunks.front();
      return std::tuple(chunk.offset, tensor.dtype, tensor.shape, chunk.strides);
    };
    // Older versions list no shared tensors, but torch.save keeps them one.
    std::map<decltype(place_of({})), const ContainerTensor*> by_place;
    std::vector<std::string> unlisted;
    for (const auto& [name, master] : masters) {
      if (const auto copy = model_.module.find(name); copy != model_.module.end()) {
        by_place[place_of(copy->second)] = &master;
      } else {
        unlisted.push_back(name);
      }
    }
    if (!unlisted.empty()) {
      fail("{}: the optimizer trained {}, but the model's state dict has other names",
           folder_.string(), list_some(unlisted));
    }
    Container weights = masters;
    add_aliases(masters, weights);
    for (const auto& [name, copy] : model_.module) {
      const auto master = by_place.find(place_of(copy));
      weights.emplace(name, master == by_place.end() ? copy : *master->second);
    }
    return weights;
  }

  Container frozen_pieces() {
    check_ranks(files_.rank_models, std::ssize(files_.optimizers));
    const std::vector<NamedShape> shapes = model_.frozen_shapes.value_or(std::vector<NamedShape>());
    check_stripe_count(shapes.size(), files_.rank_models.size());
    std::vector<Partitions> pieces(shapes.size());
    for (const auto& [rank, name] : files_.rank_models) {
      const RankStates states = rank == 0 ? model_.own : read_rank_states(open(name));
      save_.admit(name, states.marks);
      for (size_t index = 0; index < shapes.size(); ++index) {
        const auto piece = states.frozen.find(shapes[index].name);
        if (piece == states.frozen.end()) {
          fail("{} lacks its piece of the frozen tensor {}; the files are of different runs", name,
               shapes[index].name);
        }
        pieces[index].add(piece->second);
      }
    }
    Groups groups;
    groups.reserve(shapes.size());
    for (const NamedShape& tensor : shapes) groups.push_back({tensor});
    return under_state_dicts_names(cut_striped_groups(groups, std::move(pieces)), model_.module);
  }

  // Under ZeRO-3 the state dict has the buffers, and for each parameter a placeholder.
  Container fill_placeholders(Container parameters) {
    parameters.merge(frozen_pieces());
    Container weights = parameters;
    add_aliases(parameters, weights);
    for (std::string& name : model_.buffers) use_state_dicts_name(model_.module, name);
    std::ranges::sort(model_.buffers);
    std::vector<std::string> lost;
    for (const auto& [name, tensor] : model_.module) {
      const bool is_new = weights.emplace(name, tensor).second;
      const bool hollow = tensor.shape == Dims{0} || tensor.shape == Dims{1};  // By the version.
      if (is_new && hollow && !std::ranges::binary_search(model_.buffers, name)) {
        // A LoRA's frozen base comes from elsewhere.
        const bool is_bases = model_.omits_frozen_list && name.starts_with("base_model.model.");
        if (!is_bases) lost.push_back(name);
        weights.erase(name);
      }
    }
    if (!lost.empty()) {
      fail(
          "{} has only ZeRO-3's placeholders for {}, since {}. Save the model with its weights "
          "gathered",
          folder_.string(), list_some(lost),
          model_.omits_frozen_list ? "it was saved with exclude_frozen_parameters"
                                   : "the optimizer did not hold them");
    }
    return weights;
  }

  fs::path folder_;
  Files files_;
  Checkpoint& checkpoint_;
  ModelStates model_;
  OneSave save_;
};

}  // namespace
}  // namespace reloom::deepspeed

namespace reloom {

const SaveForm kDeepSpeedSave = {
    .layout = "deepspeed",
    .format = "DeepSpeed checkpoint",
    .lies_in =
        [](const Listing& listing) {
          return std::ranges::any_of(listing.names, deepspeed::is_state_file);
        },
    .lack = deepspeed::find_lack,
    .read = [](const Listing& listing,
               Checkpoint& checkpoint) { return deepspeed::Reader(listing, checkpoint).read(); },
};

bool holds_deepspeed_masters(const Listing& listing) {
  const deepspeed::Files files(listing);
  if (!files.refusal.empty()) return false;
  if (!files.optimizers.empty()) return true;
  if (files.whole_model.empty() || !deepspeed::find_lack(listing).empty()) return false;
  const FileStamps unrecorded;
  const BlobPtr blob = open_blob(listing.folder / files.whole_model);
  return !deepspeed::read_model_states(blob, files.numbers_model_ranks).masters.empty();
}

bool excludes_frozen_tensors(const Checkpoint& checkpoint) {
  return checkpoint.details.contains(deepspeed::kFrozenDetail);
}

}  // namespace reloom

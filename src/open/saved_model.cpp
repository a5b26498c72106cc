#include "open/saved_model.h"

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "base/text.h"
#include "checkpoint/file_kinds.h"
#include "checkpoint/folder.h"
#include "open/deepspeed_save.h"
#include "open/megatron_legacy.h"
#include "open/opening.h"
#include "open/run_root.h"
#include "open/verl_megatron.h"

namespace reloom {
namespace {

using Form = SavedModel::Form;

// The subfolders that lead from a step to its model. NeMo-RL's is in policy/weights/model.
constexpr std::array<std::string_view, 8> kWaysIn = {
    "actor",        "_actor", "policy", "weights", "dist_ckpt", "model", "pytorch_model_fsdp_0",
    "pytorch_model"};
constexpr std::array<std::string_view, 2> kExportFolders = {kConsolidatedFolder, "huggingface"};
// A step's other models, which have to be named.
constexpr std::array<std::string_view, 5> kOtherModels = {
    "critic", "_critic", "value", "pytorch_model_fsdp_1", "pytorch_model_1"};
constexpr std::string_view kUnfinishedMark = ".incomplete";
// Links may lead in a circle.
constexpr int kMostLevels = 8;

bool is_way_in(const std::string& name) {
  return std::ranges::find(kWaysIn, name) != kWaysIn.end() ||
         std::ranges::find(kOtherModels, name) != kOtherModels.end();
}

void require_finished(const fs::path& step) {
  if (is_present(step / kUnfinishedMark)) {
    fail("the save of {} did not finish, as its {} shows; give an earlier step's folder",
         step.string(), kUnfinishedMark);
  }
}

bool holds_dcp(const Listing& listing) {
  return listing.has(kDcpIndexFile) ||
         std::ranges::any_of(listing.names,
                             [](const std::string& name) { return name.ends_with(".distcp"); });
}

// What lies in the folder itself.
std::optional<SavedModel> weights_in(const Listing& listing) {
  const fs::path& folder = listing.folder;
  if (is_safetensors_folder(folder)) return SavedModel{folder, Form::kExport};
  const bool sharded = std::ranges::any_of(listing.names, is_rank_shard);
  const bool marked = listing.has(kMegatronMarkerFile);
  if (sharded && listing.has(kDcpIndexFile) && !marked) {
    fail("{} holds two sets of weights: sharded safetensors, and {}. Remove the stale one",
         folder.string(), kDcpIndexFile);
  }
  if (marked && holds_dcp(listing)) return SavedModel{folder, Form::kMegatron};
  if (sharded || holds_dcp(listing))
    return SavedModel{folder, sharded ? Form::kSharded : Form::kDcp};
  // Trainer's FSDP and DeepSpeed files beside an adapter hold that adapter again.
  const bool adapter = listing.has("adapter_config.json");
  const bool whole =
      listing.has("pytorch_model.bin") || listing.has("pytorch_model.bin.index.json");
  if (adapter && !whole) return SavedModel{folder, Form::kAdapter};
  if (const SaveForm* form = find_save_form(listing))
    return SavedModel{folder, Form::kListed, form};
  if (is_legacy_iteration(folder)) return SavedModel{folder, Form::kMegatron};
  return std::nullopt;
}

// Why the save cannot be whole, or nothing.
std::string lack_of(const SavedModel& saved) {
  const Listing listing(saved.folder);
  if (saved.form == Form::kListed) return saved.listed->lack(listing);
  if (saved.form == Form::kExport) return lack_in_safetensors_folder(saved.folder);
  if (saved.form == Form::kAdapter) {
    const auto count = std::ranges::count_if(listing.names, is_adapter_file);
    const bool in_state = listing.has(kDeepSpeedPointer) ||
                          is_present(saved.folder / "pytorch_model_fsdp_0" / kDcpIndexFile);
    return count > 1 || in_state ? "" : "it lacks the adapter's weights";
  }
  return holds_dcp(listing) && !listing.has(kDcpIndexFile)
             ? fmt::format("it lacks {}", kDcpIndexFile)
             : "";
}

// Trainer, Megatron and verl write these last. People delete them too, so earlier steps are the
// measure.
std::string lacking_mark(const fs::path& step, const SavedModel& saved,
                         std::span<const NamedStep> earlier) {
  const fs::path inner = saved.folder.lexically_relative(step);
  for (const fs::path& mark : {fs::path(kTrainerStateFile), inner / kMegatronMarkerFile,
                               fs::path("actor/ckpt_contents.json")}) {
    const auto has_it = [&](const NamedStep& other) {
      return is_present(step.parent_path() / other.name / mark);
    };
    if (!is_present(step / mark) && std::ranges::any_of(earlier, has_it)) {
      return fmt::format("it lacks {}, which is written last", mark.filename().string());
    }
  }
  return "";
}

// The file that stands for weights at the top of a folder.
fs::path top_file(const Listing& listing, const SavedModel& saved) {
  if (saved.form == Form::kAdapter) return saved.folder / "adapter_config.json";
  if (saved.form == Form::kExport) {
    return saved.folder / (has_current_index(saved.folder) ? kIndexFile : kSingleWeightsFile);
  }
  const auto found = std::ranges::find_if(listing.names, [](const std::string& name) {
    return name.find("model") != std::string::npos && is_weights_file(name);
  });
  return found == listing.names.end() ? saved.folder : saved.folder / *found;
}

std::optional<SavedModel> look_in(const fs::path& folder, int levels);

// Under DeepSpeed, Trainer's step holds the master weights and, beside them, a copy in 16 bits.
SavedModel masters_or_copy(const Listing& step, const Pointer& pointer, SavedModel copy,
                           int levels) {
  if (copy.form == Form::kAdapter) return copy;
  std::optional<SavedModel> masters = look_in(step.folder / pointer.target, levels);
  if (!masters || !holds_deepspeed_masters(Listing(masters->folder))) {
    copy.notes.push_back(fmt::format(
        "{} has no master weights that Reloom reads, so these are Trainer's copy, which is rounded "
        "if it trained in 16 bits",
        pointer.target));
    return copy;
  }
  masters->rounded_copy = top_file(step, copy);
  masters->reason = fmt::format("its weights are in full precision, unlike those of {}",
                                masters->rounded_copy.filename().string());
  return std::move(*masters);
}

// Weights at the top of a folder that may also be a run's root.
SavedModel settle_top(const Listing& listing, SavedModel own, int levels) {
  const fs::path& root = listing.folder;
  if (own.form == Form::kExport && listing.has(kTrackerFile)) {
    fail(
        "{} holds both safetensors and a Megatron run. Give the folder of the iteration that {} "
        "names for the run, or {} for the safetensors",
        root.string(), kTrackerFile, top_file(listing, own).string());
  }
  const bool is_iteration = own.form == Form::kMegatron || own.form == Form::kDcp;
  if (is_iteration && steps_in(listing).empty()) return own;
  if (const std::optional<Pointer> pointer = read_pointer(listing, false)) {
    if (pointer->file == kDeepSpeedPointer && is_trainers_step(listing)) {
      return masters_or_copy(listing, *pointer, std::move(own), levels);
    }
    if (is_iteration) {
      fail(
          "{} holds both a checkpoint of its own and a run, and either may be stale. Give {} for "
          "the run, or move the other to a folder of its own",
          root.string(), (root / pointer->target).string());
    }
    if (own.form != Form::kAdapter || pointer->file == kDeepSpeedPointer) {
      fail_rivals(root, top_file(listing, own), root / pointer->target);
    }
    own = look_in(root / pointer->target, levels).value_or(own);
  }
  if (own.folder != root || is_iteration) return own;
  refuse_rival_steps(root, top_file(listing, own));
  const auto is_trainers = [](const NamedStep& each) { return each.step.kind == "checkpoint-"; };
  if (std::ranges::any_of(steps_in(listing), is_trainers)) {
    own.reason = "Trainer leaves its final or best model there, beside its steps";
  }
  return own;
}

SavedModel follow(const Listing& listing, const Pointer& pointer, int levels) {
  const fs::path& root = listing.folder;
  std::optional<SavedModel> found = look_in(root / pointer.target, levels);
  if (!found) {
    fail("{} names {}, which holds no weights. If its save did not finish, give an earlier step",
         (root / pointer.file).string(), pointer.target);
  }
  found->reason = fmt::format("named by {}", pointer.file);
  const std::optional<Step> named = parse_step(pointer.target);
  for (const auto& [step, name] : steps_in(listing)) {
    if (named && (step.kind != named->kind || step.number <= named->number)) continue;
    found->reason += fmt::format("; there is also {}", name);
    break;
  }
  // A tracker may still name the point that another trainer began from, and DeepSpeed's pointer
  // the end of a run that Trainer has taken further.
  if (pointer.file == kDeepSpeedPointer ||
      (pointer.file == kTrackerFile && (!named || named->number == 0))) {
    refuse_rival_steps(root, root / pointer.target, pointer.file == kTrackerFile ? "iter_" : "");
  }
  return std::move(*found);
}

// What a trainer saved comes before any export.
std::optional<SavedModel> look_below(const Listing& listing, int levels) {
  std::optional<SavedModel> found;
  const auto consider = [&](std::string_view name) {
    const bool settled = found && found->form != Form::kExport && found->form != Form::kAdapter;
    if (settled || !listing.has(name)) return;
    std::optional<SavedModel> other = look_in(listing.folder / name, levels);
    if (other && (!found || other->form != Form::kExport)) found = std::move(other);
  };
  std::ranges::for_each(kWaysIn, consider);
  if (found && listing.has("huggingface") &&
      is_safetensors_folder(listing.folder / "huggingface") && is_verl_state_alone(found->folder)) {
    found.reset();
  }
  if (!found) std::ranges::for_each(kExportFolders, consider);
  if (!found) consider("lora_adapter");
  if (!found) return found;
  refuse_rival_steps(listing.folder, found->folder);
  for (const std::string_view name : kOtherModels) {
    if (!listing.has(name)) continue;
    found->notes.push_back(
        fmt::format("for the other model of this step, give {}", (listing.folder / name).string()));
  }
  return found;
}

// What look_in would refuse a step for, though it only shows that the step is not whole.
std::string plain_lack(const fs::path& step, int levels) {
  if (is_present(step / kUnfinishedMark)) return fmt::format("it is marked {}", kUnfinishedMark);
  const Listing listing(step);
  if (!listing.has(kDeepSpeedPointer) || weights_in(listing)) return "";
  const std::optional<Pointer> pointer = read_pointer(listing, false);
  if (pointer && look_in(step / pointer->target, levels)) return "";
  return fmt::format("it lacks the save that '{}' names", kDeepSpeedPointer);
}

// The latest complete one or, if none is, the latest, whose reader then says what is wrong.
std::optional<SavedModel> choose_step(const Listing& listing, int levels) {
  const fs::path& root = listing.folder;
  const std::vector<NamedStep> steps = steps_in(listing);
  std::optional<SavedModel> latest;
  std::vector<std::string> passed;
  for (size_t index = 0; index < steps.size(); ++index) {
    const fs::path step = root / steps[index].name;
    const bool has_earlier =
        index + 1 < steps.size() && steps[index + 1].step.kind == steps[index].step.kind;
    std::string lack = has_earlier || latest ? plain_lack(step, levels) : "";
    std::optional<SavedModel> found = lack.empty() ? look_in(step, levels) : std::nullopt;
    if (lack.empty()) lack = found ? lack_of(*found) : "it holds no weights";
    if (found && lack.empty() && has_earlier) {
      lack = lacking_mark(step, *found, std::span(steps).subspan(index + 1));
    }
    if (found && lack.empty()) {
      refuse_rival_steps(root, found->folder);
      if (steps.size() > 1 || found->reason.empty()) {
        found->reason = passed.empty() ? "the latest step" : "the latest complete step";
      }
      found->notes.insert(found->notes.end(), passed.begin(), passed.end());
      return found;
    }
    passed.push_back(fmt::format("warning: {} is passed over: {}", step.string(), lack));
    if (!latest) latest = std::move(found);
    // Another trainer's steps are no earlier saves of this run.
    if (!has_earlier && latest) break;
  }
  return latest;
}

std::optional<SavedModel> look_in(const fs::path& folder, int levels) {
  if (levels-- == 0 || !is_folder(folder)) return std::nullopt;
  require_finished(folder);
  const Listing listing(folder);
  if (std::optional<SavedModel> own = weights_in(listing)) {
    return settle_top(listing, std::move(*own), levels);
  }
  if (const std::optional<Pointer> pointer = read_pointer(listing, true)) {
    return follow(listing, *pointer, levels);
  }
  std::optional<SavedModel> found = look_below(listing, levels);
  if (!found) found = choose_step(listing, levels);
  for (const std::string_view name : {"release", "checkpoint", "checkpoints"}) {
    if (found || !listing.has(name)) continue;
    found = look_in(folder / name, levels);
    if (found && found->reason.empty()) found->reason = "the only one";
  }
  return found;
}

}  // namespace

bool is_rank_shard(std::string_view name) {
  return name.starts_with("shard-") && name.ends_with(".safetensors");
}

std::vector<std::string> SavedModel::all_notes() const {
  std::vector<std::string> all;
  all.reserve(notes.size() + 1);
  if (!reason.empty())
    all.push_back(printable(fmt::format("using {} ({})", folder.string(), reason)));
  for (const std::string& note : notes) all.push_back(printable(note));
  return all;
}

std::optional<SavedModel> find_saved_model(const fs::path& path) {
  std::optional<SavedModel> found = look_in(path, kMostLevels);
  for (fs::path above = fs::weakly_canonical(path); found && is_way_in(above.filename());) {
    above = above.parent_path();
    require_finished(above);
  }
  return found;
}

std::vector<fs::path> folders_around(const SavedModel& saved) {
  std::vector<fs::path> folders = {saved.folder / kAutomodelSettingsFolder,
                                   saved.folder / kConsolidatedFolder, saved.folder,
                                   saved.folder / "huggingface"};
  fs::path level = fs::weakly_canonical(saved.folder);
  // DeepSpeed's tag is any word, and Trainer's root may have what its steps lack.
  const auto lies_in_its_home = [&] {
    const std::string name = level.filename();
    const std::optional<Step> step = parse_step(name);
    return is_way_in(name) || is_present(level.parent_path() / kDeepSpeedPointer) ||
           (step && (step->kind == "checkpoint-" || step->kind == "global_step"));
  };
  while (level.has_relative_path() && lies_in_its_home()) {
    const bool in_step = is_way_in(level.filename());
    level = level.parent_path();
    folders.insert(folders.end(), {level / "huggingface", level});
    // NeMo-RL's is the one that it trained with. Outside the step, it may be anyone's.
    folders.insert(in_step ? folders.begin() : folders.end(), level / "tokenizer");
  }
  return folders;
}

}  // namespace reloom

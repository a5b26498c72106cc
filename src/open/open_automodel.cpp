#include "checkpoint/companions.h"
#include "checkpoint/folder.h"
#include "containers/safetensors.h"
#include "layouts/expert_orientation.h"
#include "layouts/hf.h"
#include "layouts/mtp.h"
#include "layouts/towers.h"
#include "models/config.h"
#include "open/automodel_run.h"
#include "open/carrying.h"
#include "open/dcp_weights.h"
#include "open/missing_files.h"
#include "open/opening.h"

namespace reloom {
namespace {

Container read_rank_shards(const fs::path& folder) {
  std::vector<fs::path> files;
  for (const std::string& name : list_folder(folder)) {
    if (is_rank_shard(name)) files.push_back(folder / name);
  }
  return read_safetensors_pieces(files);
}

// The files state no whole shapes, so a missing last rank must not pass for a smaller tensor.
void check_extents(const Layout& layout, Container& container, const Checkpoint& checkpoint) {
  for (const StoredTensor& tensor : layout) {
    const auto found = container.find(tensor.name);
    const Dims shape = tensor.declared.value_or(tensor.shape);
    if (found == container.end() || found->second.shape == shape ||
        !Box::whole(found->second.shape).lies_in(shape)) {
      continue;
    }
    fail(
        "{}: the pieces of tensor {} reach {}, but the config implies {}. The last rank's file is "
        "missing, or the config is another model's",
        checkpoint.path.string(), tensor.name, to_string(found->second.shape), to_string(shape));
  }
}

void bind_family(const StatedSettings& config, Container container, bool sharded,
                 const Supplied& supplied, Checkpoint& checkpoint) {
  set_aside_non_weights(container, checkpoint);
  const auto has = [&](std::string_view name) { return container.contains(name); };
  const auto model = in_context(config.origin, [&] {
    return std::make_shared<const Model>(
        with_stored_mtp(with_held_towers(read_config(config.values), has), has));
  });
  Layout layout = stored_hf_layout(*model, has).layout;
  orient_stored_experts(*model, shapes_in(container), layout);
  if (sharded) check_extents(layout, container, checkpoint);
  bind_checkpoint(checkpoint, model, config.values, layout, std::move(container),
                  supplied.tolerant);
}

// Automodel keeps both beside the folder of the weights, and NeMo-RL the optimizer one further up.
void note_training_state(const SavedModel& saved, Checkpoint& checkpoint) {
  fs::path weights = fs::weakly_canonical(saved.folder);
  if (weights.filename() == kConsolidatedFolder) weights = weights.parent_path();
  const fs::path step = weights.parent_path();
  const bool nemo_rl = step.filename() == "weights" && is_folder(step.parent_path() / "optimizer");
  if (checkpoint.set_aside.contains("trainer state") || nemo_rl ||
      (weights.filename() == kAutomodelFolder &&
       (is_folder(step / "optim") || is_present(step / "step_scheduler.pt")))) {
    checkpoint.left_behind.emplace_back(
        "the optimizer state and the iteration; training from the output starts at 0");
  }
}

}  // namespace

std::optional<Checkpoint> open_automodel(const fs::path& path, const Supplied& supplied) {
  using Form = SavedModel::Form;
  const std::optional<SavedModel> saved = find_saved_model(path);
  if (!saved) return std::nullopt;
  const fs::path& folder = saved->folder;
  if (saved->form == Form::kAdapter) {
    fail("{} holds an adapter, not a model; give the base model, and this with --lora",
         folder.string());
  }
  Checkpoint checkpoint;
  if (saved->form == Form::kConsolidated) checkpoint = open_safetensors_folder(folder, supplied);
  if (!saved->reason.empty()) {
    checkpoint.notes.push_back(fmt::format("using {} ({})", folder.string(), saved->reason));
  }
  if (saved->form == Form::kConsolidated) {
    note_training_state(*saved, checkpoint);
    return checkpoint;
  }

  const bool sharded = saved->form == Form::kSharded;
  checkpoint.path = folder;
  checkpoint.layout = "automodel";
  checkpoint.details["format"] = sharded ? "sharded safetensors" : "distributed checkpoint";
  std::vector<fs::path> places = {folder / kAutomodelSettingsFolder, folder / kConsolidatedFolder,
                                  folder};
  const auto home = std::ranges::find_if(
      places, [](const fs::path& place) { return is_present(place / kConfigFile); });
  const auto config = merge_configs(home == places.end() ? std::nullopt : read_config_in(*home),
                                    supplied, checkpoint.notes);
  // Megatron's opener says what is wrong with an unfinished save of its own.
  std::string reason = config ? reason_to_carry(*config, supplied) : "";
  if (!sharded && (!config || !reason.empty()) && has_megatron_keys(folder)) return std::nullopt;
  if (!config) {
    fail("{} has no {}; give the model's with --config", folder.string(), kConfigFile);
  }
  std::optional<Container> container;
  if (sharded) {
    container = read_rank_shards(folder);
  } else if (reason.empty()) {
    const Model model =
        in_context(config->origin, [&] { return Model(read_config(config->values)); });
    container = read_dcp_of_family(folder, model, checkpoint);
  } else {
    container = read_dcp_of_carried(folder, checkpoint);
  }
  if (!container) return std::nullopt;
  note_training_state(*saved, checkpoint);
  // The config may be that of the quantized model that training started from.
  if (reason.empty() && holds_codes(*container)) {
    reason = reason_not_to_decode(folder, *container, *config, config->values);
  }
  if (reason.empty()) {
    bind_family(*config, std::move(*container), sharded, supplied, checkpoint);
  } else {
    if (sharded) require_every_rank(folder, *container, config->values, supplied);
    bind_carried(checkpoint, config->values, std::move(*container), SavedBy::kTrainer, reason,
                 supplied);
  }
  places = {home == places.end() ? folder : *home};
  if (const fs::path above = fs::weakly_canonical(folder).parent_path();
      above.filename() == "weights") {
    places.insert(places.begin(), above.parent_path() / "tokenizer");
  }
  add_companions(supplied.beside(places), checkpoint);
  return checkpoint;
}

}  // namespace reloom

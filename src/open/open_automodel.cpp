#include "base/text.h"
#include "checkpoint/companions.h"
#include "checkpoint/folder.h"
#include "containers/dcp.h"
#include "containers/safetensors.h"
#include "layouts/hf.h"
#include "layouts/mtp.h"
#include "layouts/shard.h"
#include "models/config.h"
#include "open/automodel_run.h"
#include "open/opening.h"

namespace reloom {
namespace {

// What a trainer put in front of the model's names, such as "app.model.". Empty if no key is the
// model's.
std::optional<std::string> model_prefix(const fs::path& folder, std::span<const std::string> keys) {
  constexpr std::string_view kLandmark = "model.norm.weight";
  std::vector<std::string> prefixes;
  for (const std::string& key : keys) {
    const std::string name = unwrapped_name(key);
    if (name == kLandmark || name.ends_with(fmt::format(".{}", kLandmark))) {
      prefixes.push_back(name.substr(0, name.size() - kLandmark.size()));
    }
  }
  if (prefixes.size() > 1) {
    fail("{} holds several models, under the prefixes '{}'; save the one you want alone",
         folder.string(), join(prefixes, "', '"));
  }
  return prefixes.empty() ? std::nullopt : std::optional(prefixes.front());
}

bool is_trainer_state(std::string_view name, std::string_view prefix) {
  if (!prefix.empty()) return !name.starts_with(prefix);
  // Beside bare names, anything else might be a head of the model.
  return name.starts_with("optim") || name.starts_with("rng") || name == "step";
}

std::optional<Container> read_dcp_weights(const fs::path& folder, Checkpoint& checkpoint) {
  const auto prefix =
      model_prefix(folder, read_dcp(folder, [](std::string_view) { return false; }).unwanted);
  if (!prefix) return std::nullopt;
  DcpCheckpoint dcp = read_dcp(folder, [&](std::string_view key) {
    return !is_trainer_state(unwrapped_name(key), *prefix);
  });
  if (const auto count = std::ssize(dcp.unwanted) + std::ssize(dcp.objects); count > 0) {
    checkpoint.set_aside["trainer state"] = count;
  }
  Container container;
  for (auto& [key, tensor] : dcp.tensors) {
    const std::string name = unwrapped_name(key).substr(prefix->size());
    if (!container.emplace(name, std::move(tensor)).second) {
      fail("{} holds the tensor {} under two names", folder.string(), name);
    }
  }
  return container;
}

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
    if (found == container.end() || found->second.shape == tensor.shape ||
        !Box::whole(found->second.shape).lies_in(tensor.shape)) {
      continue;
    }
    fail(
        "{}: the pieces of tensor {} reach {}, but the config implies {}. The last rank's file is "
        "missing, or the config is another model's",
        checkpoint.path.string(), tensor.name, to_string(found->second.shape),
        to_string(tensor.shape));
  }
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
  auto container = sharded ? read_rank_shards(folder) : read_dcp_weights(folder, checkpoint);
  if (!container) return std::nullopt;
  set_aside_non_weights(*container, checkpoint);
  note_training_state(*saved, checkpoint);

  std::vector<fs::path> places = {folder / kAutomodelSettingsFolder, folder / kConsolidatedFolder,
                                  folder};
  const auto home = std::ranges::find_if(
      places, [](const fs::path& place) { return is_present(place / kConfigFile); });
  const auto config = merge_configs(home == places.end() ? std::nullopt : read_config_in(*home),
                                    supplied, checkpoint.notes);
  if (!config) {
    fail("{} has no {}; give the model's with --config", folder.string(), kConfigFile);
  }
  const auto has = [&](std::string_view name) { return container->contains(name); };
  const auto model = in_context(config->origin, [&] {
    return std::make_shared<const Model>(with_stored_mtp(read_config(config->values), has));
  });
  const Layout layout = stored_hf_layout(*model, has).layout;
  if (sharded) check_extents(layout, *container, checkpoint);

  places = {home == places.end() ? folder : *home};
  if (const fs::path above = fs::weakly_canonical(folder).parent_path();
      above.filename() == "weights") {
    places.insert(places.begin(), above.parent_path() / "tokenizer");
  }
  add_companions(supplied.beside(places), checkpoint);
  bind_checkpoint(checkpoint, model, config->values, layout, std::move(*container),
                  supplied.tolerant);
  return checkpoint;
}

}  // namespace reloom

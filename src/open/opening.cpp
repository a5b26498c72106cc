#include "open/opening.h"

#include <set>

#include "adapters/merge.h"
#include "base/choice.h"
#include "checkpoint/folder.h"
#include "checkpoint/head_file.h"
#include "checkpoint/hub.h"
#include "containers/safetensors.h"
#include "layouts/towers.h"
#include "models/carried.h"
#include "models/comparing.h"
#include "models/config.h"
#include "models/modules/score_head.h"
#include "open/adapter_files.h"
#include "open/heads.h"
#include "open/open.h"
#include "open/open_adapter.h"
#include "open/restoring_mtp.h"
#include "open/restoring_towers.h"
#include "open/run_root.h"
#include "open/torch_saves.h"
#include "open/unmerged_state.h"
#include "patches/patching.h"

namespace reloom {
namespace {

Settings settings_of(const StatedSettings& config) {
  return in_context(config.origin, [&] { return read_config(config.values); });
}

// write_config leaves a foreign RoPE in transformers 5's spelling, which would hide changes to it.
void respell_foreign_rope(Json& config) {
  const Json* newer = find_value(config, "rope_parameters");
  if (newer == nullptr || !newer->is_object() || find_value(config, "rope_scaling") != nullptr) {
    return;
  }
  Json scaling = *newer;
  if (const Json* theta = find_value(scaling, "rope_theta")) config["rope_theta"] = *theta;
  scaling.erase("rope_theta");
  config.erase("rope_parameters");
  config["rope_scaling"] = std::move(scaling);
}

// A key among the rope settings would hide a change to the one beside them.
void unhide_rope_changes(const Json& changes, Json& config) {
  for (const char* rope : {"rope_parameters", "rope_scaling"}) {
    const auto object = config.find(rope);
    if (object == config.end() || !object->is_object()) continue;
    for (const char* key : {"rope_theta", "partial_rotary_factor"}) {
      if (find_value(changes, key) != nullptr) object->erase(key);
    }
  }
  const Json* inner = find_value(changes, "text_config");
  if (inner != nullptr && config.contains("text_config")) {
    unhide_rope_changes(*inner, config["text_config"]);
  }
}

// `own` with the settings that a partial config names.
StatedSettings overlay(const StatedSettings& own, const StatedSettings& partial, bool carried,
                       std::vector<std::string>& notes) {
  Json values = carried ? own.values : write_config(settings_of(own), own.values);
  Json changes = partial.values;
  // In the spellings that `values` has.
  if (const Json* rope = find_value(partial.values, "rope_parameters");
      rope != nullptr && !carried) {
    changes.erase("rope_parameters");
    changes["rope_scaling"] = *rope;
  }
  if (!carried) unhide_rope_changes(changes, values);
  if (!carried && (changes.contains("rope_scaling") || changes.contains("rope_theta"))) {
    respell_foreign_rope(values);
  }
  if (!carried && changes.contains("num_local_experts") && values.contains("num_experts")) {
    changes["num_experts"] = changes["num_local_experts"];
    changes.erase("num_local_experts");
  }
  for (const auto& item : changes.items()) {
    if (values.contains(item.key())) continue;
    notes.push_back(fmt::format("warning: '{}' in {} is not a key of {}; it is added as it is",
                                item.key(), partial.origin, own.origin));
  }
  values.update(changes, true);
  return {partial.origin, values};
}

[[noreturn]] void fail_unrecognised(const fs::path& folder) {
  if (parse_step(fs::weakly_canonical(folder).filename().string())) {
    fail("the step {} holds no weights. If its save did not finish, give an earlier step's folder",
         folder.string());
  }
  for (const fs::path& home : {folder, folder / "checkpoint", folder / "checkpoints"}) {
    const std::vector<NamedStep> steps = steps_in(Listing(home));
    if (steps.empty()) continue;
    fail("{} holds no weights, nor do its steps, such as {}. Their saves did not finish",
         home.string(), steps.front().name);
  }
  fail(
      "{} holds no checkpoint that Reloom knows: expected {}, {}, pytorch_model.bin, or a "
      "trainer's save or run",
      folder.string(), kSingleWeightsFile, kIndexFile);
}

Checkpoint open_saved(const SavedModel& saved, const Supplied& supplied) {
  using Form = SavedModel::Form;
  if (saved.form == Form::kAdapter) {
    fail(
        "{} holds an adapter, not a model; give the base model, and this with --lora. To convert "
        "it without merging, give --to peft, and the base with --config",
        saved.folder.string());
  }
  if (saved.form == Form::kMegatron) return open_megatron(saved, supplied);
  if (saved.form == Form::kExport) {
    Checkpoint checkpoint = open_safetensors_folder(saved.folder, supplied);
    note_training_state(saved, checkpoint);
    return checkpoint;
  }
  std::optional<Checkpoint> checkpoint = open_save(saved, supplied);
  return checkpoint ? std::move(*checkpoint) : open_megatron(saved, supplied);
}

// Without a `file`, the folder's pytorch_model.bin or its shards.
Checkpoint open_torch_save(const fs::path& folder, const fs::path& file, const Supplied& supplied) {
  return open_saved(
      {.folder = folder, .form = SavedModel::Form::kListed, .listed = &kTorchBinForm, .file = file},
      supplied);
}

Checkpoint open_folder(const fs::path& folder, const Supplied& supplied) {
  const std::optional<SavedModel> saved = find_saved_model(folder);
  if (!saved) fail_unrecognised(folder);
  try {
    Checkpoint checkpoint = open_saved(*saved, supplied);
    const std::vector<std::string> notes = saved->all_notes();
    checkpoint.notes.insert(checkpoint.notes.begin(), notes.begin(), notes.end());
    return checkpoint;
  } catch (const Error& error) {
    if (saved->rounded_copy.empty()) throw;
    fail("{}. For the trainer's copy in 16 bits, give {}", error.what(),
         saved->rounded_copy.string());
  }
}

// The one that the user gave, or the one that was saved in the same state dict.
std::optional<FittedAdapter> adapter_for(Checkpoint& checkpoint, const OpenOptions& options) {
  const bool has_own = awaits_own_adapter(checkpoint);
  if (!options.lora && !has_own) return std::nullopt;
  checkpoint.source->require_flawless();
  if (!options.lora) {
    checkpoint.notes.emplace_back("the LoRA that this run trained is merged into its base");
    std::optional<FittedAdapter> own = read_state_adapter(checkpoint, checkpoint.path);
    if (!own) fail("{} changed while it was being opened", checkpoint.path.string());
    return own;
  }
  FittedAdapter given =
      open_adapter(checkpoint, resolve_path_or_hub_id(*options.lora, options, false));
  if (has_own && !lies_within(fs::canonical(given.folder), fs::canonical(checkpoint.path))) {
    fail(
        "{} holds a LoRA of its own, which {} would replace. Convert it first to merge both, or "
        "give "
        "its base as the source",
        checkpoint.path.string(), given.folder.string());
  }
  return given;
}

}  // namespace

std::vector<std::string> Supplied::tensor_names() const {
  std::vector<std::string> names;
  if (folder.empty()) return names;
  if (has_current_index(folder)) {
    const Json files = read_json_object(folder / kIndexFile).value("weight_map", Json::object());
    for (const auto& item : files.items()) names.push_back(item.key());
  } else if (const fs::path file = folder / kSingleWeightsFile;
             is_present(file) && !is_lfs_pointer(file)) {
    for (const auto& [name, tensor] : read_safetensors(open_blob(file)).tensors) {
      names.push_back(name);
    }
  } else {
    names = names_in_bin(folder);
  }
  return names;
}

Supplied read_supplied(const OpenOptions& options) {
  Supplied supplied;
  supplied.tolerant = options.tolerant;
  supplied.carry = options.carry;
  supplied.prefer = choose<Prefer>(
      "preference", options.prefer,
      {{"", Prefer::kNeither}, {"config", Prefer::kConfig}, {"checkpoint", Prefer::kCheckpoint}});
  if (!options.config) return supplied;
  fs::path file = resolve_path_or_hub_id(*options.config, options, false);
  if (is_folder(file)) {
    file /= kConfigFile;
    const auto opened = std::make_shared<std::optional<Checkpoint>>();
    supplied.base = [options, opened]() -> std::optional<Checkpoint> {
      if (*opened) return *opened;
      const fs::path folder = resolve_path_or_hub_id(*options.config, options, true);
      Supplied itself;
      itself.folder = folder;
      itself.carry = options.carry;
      if (has_fetched_weights(folder)) {
        *opened = open_safetensors_folder(folder, itself, true);
      } else if (has_fetched_bin(folder)) {
        *opened = open_torch_save(folder, "", itself);
      }
      return *opened;
    };
  }
  if (file.filename() == kConfigFile)
    supplied.folder = file.has_parent_path() ? file.parent_path() : ".";
  supplied.config = {file.string(), read_json_object(file)};
  return supplied;
}

std::optional<StatedSettings> read_config_in(const fs::path& folder) {
  const fs::path file = folder / kConfigFile;
  if (!is_present(file)) return std::nullopt;
  return StatedSettings{file.string(), read_json_object(file)};
}

std::optional<StatedSettings> merge_configs(const std::optional<StatedSettings>& own,
                                            const Supplied& supplied,
                                            std::vector<std::string>& notes) {
  if (!own || !supplied.config) return own ? own : supplied.config;
  const bool complete = supplied.config->values.contains("model_type");
  if (complete && supplied.prefer == Prefer::kConfig) {
    notes.push_back(fmt::format("used {} in place of {}", supplied.config->origin, own->origin));
    return supplied.config;
  }
  const bool carried = supplied.carry || !has_family(own->values) ||
                       (complete && !has_family(supplied.config->values));
  const StatedSettings other =
      complete ? *supplied.config : overlay(*own, *supplied.config, carried, notes);
  const auto compared = [&](StatedSettings config) {
    if (!carried) return settings_of(config);
    // A classifier adds these to the config of the language model that it started from.
    for (const char* key :
         {"id2label", "label2id", "num_labels", "problem_type", "summary_dropout_prob"}) {
      if (find_value(other.values, key) == nullptr) config.values.erase(key);
    }
    erase_quantization(config.values);  // That is the checkpoint's own affair.
    return carried_settings(config.values);
  };
  // The language model was saved alone, and the rest is restored once it is open.
  const bool part = !carried && is_text_of(own->values, other.values);
  std::vector<std::string> differences;
  for (const auto& [setting, first, second] : compare_settings(compared(*own), compared(other))) {
    if (part && setting == "model_type") continue;
    differences.push_back(fmt::format("'{}' is {} in {} but {} in {}", setting, first, own->origin,
                                      second, other.origin));
  }
  if (differences.empty()) {
    StatedSettings agreed = complete ? *own : other;
    // It may say which class a head belongs to.
    if (!carried && complete && !stated_head(own->values).replaces())
      copy_head(other.values, agreed.values);
    return agreed;
  }
  if (supplied.prefer == Prefer::kNeither) {
    fail("{}. Choose with --prefer config or --prefer checkpoint", join(differences, "; "));
  }
  const StatedSettings& chosen = supplied.prefer == Prefer::kConfig ? other : *own;
  notes.push_back(fmt::format("{}; used {}", join(differences, "; "), chosen.origin));
  return chosen;
}

void bind_checkpoint(Checkpoint& checkpoint, std::shared_ptr<const Model> model, const Json& config,
                     const Layout& layout, Container container, bool tolerant) {
  checkpoint.config = std::make_shared<Json>(
      model->is_carried() ? config : write_config(model->settings(), config));
  checkpoint.source = in_context(checkpoint.path.string(), [&] {
    return std::make_shared<Source>(std::move(model), layout, std::move(container), tolerant);
  });
  std::set<const Blob*> blobs;
  for (const SourceChunk& chunk : checkpoint.source->chunks()) blobs.insert(&chunk.blob());
  for (const Blob* blob : blobs) checkpoint.inputs.push_back(fs::absolute(blob->name()));
}

Checkpoint open_checkpoint(const fs::path& path, const OpenOptions& options) {
  return open_checkpoint(path, options, std::nullopt);
}

Checkpoint open_checkpoint(const fs::path& path, const OpenOptions& options,
                           const std::optional<StatedSettings>& config) {
  FileStamps opened;
  Supplied supplied = read_supplied(options);
  if (config) supplied.config = config;
  fs::path folder = resolve_path_or_hub_id(path, options, true);
  const fs::path file = is_folder(folder) ? "" : folder.filename();
  const bool safetensors = file == kSingleWeightsFile || file == kIndexFile;
  const bool named = safetensors || (!file.empty() && is_torch_save(folder));
  if (!file.empty()) {
    if (!named && file != kConfigFile) {
      fail("{} is a file; give the checkpoint's folder", folder.string());
    }
    folder = folder.has_parent_path() ? folder.parent_path() : ".";
  }
  Checkpoint checkpoint = safetensors ? open_safetensors_folder(folder, supplied, true)
                          : named     ? open_torch_save(folder, folder / file, supplied)
                                      : open_folder(folder, supplied);
  if (supplied.config && !config)
    checkpoint.inputs.push_back(fs::absolute(supplied.config->origin));
  if (!checkpoint.model().is_carried()) {
    restore_towers(checkpoint, supplied);
    restore_mtp(checkpoint, supplied);
  }
  // A LoRA that was saved with its frozen model is a part of what a patch was made from.
  const bool has_own = awaits_own_adapter(checkpoint);
  if (!has_own) apply_patches(options.patches, checkpoint);
  fs::path adapter;
  if (std::optional<FittedAdapter> fitted = adapter_for(checkpoint, options)) {
    adapter = fitted->folder;
    checkpoint = merge_adapter(std::move(*fitted));
    take_value_head_of(adapter, checkpoint);
    if (options.lora) take_adapters_tokenizer(adapter, checkpoint);
  }
  if (has_own) apply_patches(options.patches, checkpoint);
  if (!named) refuse_unmerged_adapter(checkpoint, folder, adapter);
  if (const auto head = checkpoint.details.find(std::string(kValueHeadDetail));
      head != checkpoint.details.end()) {
    checkpoint.companions.erase(head->second);
  }
  checkpoint.stamps = std::move(opened.stamps);
  checkpoint.stamped = checkpoint.source;
  return checkpoint;
}

}  // namespace reloom

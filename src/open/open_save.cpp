#include <algorithm>
#include <utility>

#include "checkpoint/calibration.h"
#include "checkpoint/companions.h"
#include "checkpoint/folder.h"
#include "containers/safetensors.h"
#include "layouts/expert_orientation.h"
#include "layouts/hf.h"
#include "layouts/mtp.h"
#include "layouts/towers.h"
#include "models/config.h"
#include "models/quantization.h"
#include "open/carrying.h"
#include "open/dcp_weights.h"
#include "open/deepspeed_copies.h"
#include "open/deepspeed_save.h"
#include "open/heads.h"
#include "open/missing_files.h"
#include "open/open_torchtitan.h"
#include "open/opening.h"
#include "open/state_names.h"
#include "open/torch_saves.h"
#include "open/unmerged_state.h"

namespace reloom {
namespace {

using Form = SavedModel::Form;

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
    if (tensor.codec || found == container.end() || found->second.shape == shape ||
        !Box::whole(found->second.shape).lies_in(shape)) {
      continue;
    }
    fail(
        "{}: the pieces of tensor {} reach {}, but the config implies {}. The last rank's file is "
        "missing, or the config is another model's",
        checkpoint.path.string(), tensor.name, to_string(found->second.shape), to_string(shape));
  }
}

void bind_family(StatedSettings config, Container container, bool sharded, const Supplied& supplied,
                 Checkpoint& checkpoint) {
  const auto read = [&] { return read_config(config.values); };
  fit_names(in_context(config.origin, read), config, container, checkpoint);
  fit_head(config.values, container, checkpoint, supplied.tolerant);
  const Settings stated = read();
  set_aside_non_weights(container, checkpoint);
  // The config may be that of the quantized model that training started from.
  std::vector<CodecPtr> declared;
  if (holds_codes(container)) {
    declared =
        in_context(config.origin, [&] { return read_codecs(config.values, *stated.family); });
  }
  take_calibration(declared, container, checkpoint);
  const auto has = [&](std::string_view name) { return holds_tensor(declared, container, name); };
  const auto model = in_context(config.origin, [&] {
    return std::make_shared<const Model>(with_stored_mtp(with_held_towers(stated, has), has));
  });
  Layout layout = stored_hf_layout(*model, has).layout;
  orient_stored_experts(*model, shapes_in(container), layout);
  if (!declared.empty()) attach_codecs(declared, container, layout);
  if (sharded) check_extents(layout, container, checkpoint);
  bind_checkpoint(checkpoint, model, config.values, layout, std::move(container),
                  supplied.tolerant);
}

// Further up, a file of this name may hold the settings of the run.
bool has_models_config(const fs::path& place, const SavedModel& saved) {
  const fs::path file = place / kConfigFile;
  if (!is_present(file)) return false;
  const FileStamps unrecorded;
  const bool is_near = place == saved.folder || place.parent_path() == saved.folder;
  return (is_near && saved.file.empty()) || read_json_object(file).contains("model_type");
}

void describe_form(const SavedModel& saved, Checkpoint& checkpoint) {
  checkpoint.path = saved.folder;
  if (saved.listed != nullptr) {
    checkpoint.layout = saved.listed->layout;
    checkpoint.details["format"] = saved.listed->format;
    return;
  }
  checkpoint.layout = "automodel";
  checkpoint.details["format"] =
      saved.form == Form::kSharded ? "sharded safetensors" : "distributed checkpoint";
}

std::optional<Container> read_state_dict(const SavedModel& saved, const StatedSettings& config,
                                         bool carried, Checkpoint& checkpoint) {
  if (!saved.file.empty()) return read_torch_save(saved.file, checkpoint);
  if (saved.form == Form::kListed) return read_listed(saved, checkpoint);
  if (saved.form == Form::kSharded) return read_rank_shards(saved.folder);
  if (carried) return read_dcp_of_carried(saved.folder, checkpoint);
  const Model model = in_context(config.origin, [&] { return Model(read_config(config.values)); });
  return read_dcp_of_family(saved.folder, model, checkpoint);
}

}  // namespace

Container read_listed(const SavedModel& saved, Checkpoint& checkpoint) {
  const Listing listing(saved.folder);
  if (const std::string lack = saved.listed->lack(listing); !lack.empty()) {
    fail("{} is incomplete: {}. Its save did not finish, or a copy left files out",
         saved.folder.string(), lack);
  }
  Container weights = saved.listed->read(listing, checkpoint);
  const fs::path step = saved.rounded_copy.parent_path();
  // A copy that is incomplete shows nothing.
  if (!saved.rounded_copy.empty() && is_safetensors_folder(step) &&
      lack_in_safetensors_folder(step).empty()) {
    const FileStamps unrecorded;
    deepspeed::check_exported_copy(weights, read_safetensors_folder(step));
  }
  return weights;
}

// Automodel keeps both beside the folder of the weights, and NeMo-RL the optimizer one further up.
void note_training_state(const SavedModel& saved, Checkpoint& checkpoint) {
  constexpr std::string_view kPhrase =
      "the optimizer state and the iteration; training from the output starts at 0";
  fs::path weights = fs::weakly_canonical(saved.folder);
  if (weights.filename() == kConsolidatedFolder) weights = weights.parent_path();
  const fs::path step = weights.parent_path();
  const bool nemo_rl = step.filename() == "weights" && is_folder(step.parent_path() / "optimizer");
  const bool in_step =
      weights.filename() == kAutomodelFolder || weights.filename() == "pytorch_model_fsdp_0";
  const bool beside = in_step && (is_present(step / "step_scheduler.pt") ||
                                  std::ranges::any_of(list_folder(step), is_progress));
  if ((checkpoint.set_aside.contains("trainer state") || nemo_rl || beside) &&
      std::ranges::count(checkpoint.left_behind, kPhrase) == 0) {
    checkpoint.left_behind.emplace_back(kPhrase);
  }
}

std::optional<Checkpoint> open_save(const SavedModel& saved, const Supplied& supplied) {
  const fs::path& folder = saved.folder;
  // Megatron's opener says what is wrong with an unfinished distributed checkpoint.
  if (saved.form == Form::kDcp && !is_present(folder / kDcpIndexFile)) return std::nullopt;
  Checkpoint checkpoint;
  describe_form(saved, checkpoint);
  std::vector<fs::path> places = folders_around(saved);
  const auto found = std::ranges::find_if(
      places, [&](const fs::path& place) { return has_models_config(place, saved); });
  // A lone file may lie among anything.
  const fs::path home = found != places.end() ? *found : saved.file.empty() ? folder : "";
  const auto config =
      merge_configs(home.empty() ? std::nullopt : read_config_in(home), supplied, checkpoint.notes);
  std::string reason = config ? reason_to_carry(*config, supplied) : "";
  if (saved.form == Form::kDcp && (!config || !reason.empty()) && has_megatron_keys(folder)) {
    return std::nullopt;
  }
  if (!config) {
    fail("{} has no {}; give the model's with --config", folder.string(), kConfigFile);
  }
  std::optional<Container> container = read_state_dict(saved, *config, !reason.empty(), checkpoint);
  if (!container) return std::nullopt;
  if (saved.form == Form::kListed && saved.file.empty()) keep_frozen_model(*container, checkpoint);
  note_training_state(saved, checkpoint);
  if (saved.file.empty()) add_head_file(folder, *container, checkpoint);
  if (reason.empty()) reason = reason_to_carry_head(*container);
  // The config may be that of the quantized model that training started from.
  if (reason.empty() && holds_codes(*container)) {
    reason = reason_not_to_decode(folder, *container, *config, config->values);
  }
  const bool sharded = saved.form == Form::kSharded;
  const auto bind = [&] {
    if (is_torchtitan_state(*container)) {
      return bind_torchtitan(*config, std::move(*container), supplied, checkpoint);
    }
    if (reason.empty()) {
      return bind_family(*config, std::move(*container), sharded, supplied, checkpoint);
    }
    if (sharded) require_every_rank(folder, *container, config->values, supplied);
    bind_carried(checkpoint, config->values, std::move(*container), SavedBy::kTrainer, reason,
                 supplied);
  };
  if (excludes_frozen_tensors(checkpoint)) {
    in_context("the save was made with exclude_frozen_parameters", [&] {
      bind();
      if (reason.empty() || (supplied.base && !supplied.tensor_names().empty())) return;
      fail("only the base model shows whether {} lacks any tensor; give its folder with --config",
           folder.string());
    });
  } else {
    bind();
  }
  std::erase_if(places, [&](const fs::path& place) {
    return place != home && std::ranges::none_of(list_folder(place), is_vocabulary);
  });
  add_companions(supplied.beside(places), checkpoint);
  return checkpoint;
}

}  // namespace reloom

#include "base/text.h"
#include "checkpoint/companions.h"
#include "checkpoint/folder.h"
#include "containers/dcp.h"
#include "containers/torch_archive.h"
#include "layouts/megatron/layout.h"
#include "layouts/megatron/shard.h"
#include "layouts/mtp.h"
#include "layouts/towers.h"
#include "models/carried.h"
#include "models/family.h"
#include "models/modules/decoder.h"
#include "models/modules/score_head.h"
#include "open/bridge_adapter.h"
#include "open/dcp_weights.h"
#include "open/heads.h"
#include "open/megatron_legacy.h"
#include "open/megatron_modules.h"
#include "open/megatron_run.h"
#include "open/opening.h"
#include "open/restoring_mtp.h"
#include "open/verl_megatron.h"

namespace reloom {
namespace {

constexpr std::string_view kCommonStateKey = "common_state/shard_0_1";

void check_format(const fs::path& folder) {
  if (!is_present(folder / kDcpIndexFile)) {
    fail(
        "{} lacks {}, the index of its records. The save did not finish, or a copy left out "
        "hidden files",
        folder.string(), kDcpIndexFile);
  }
  const fs::path marker = folder / kMegatronMarkerFile;
  if (!is_present(marker)) {
    fail(
        "{} lacks {}, which Megatron writes last. The save did not finish, or this is not a "
        "torch_dist checkpoint",
        folder.string(), kMegatronMarkerFile);
  }
  const Json format = read_json_object(marker);
  in_context(marker.string(), [&] {
    const auto backend = required_value<std::string>(format, "sharded_backend");
    const auto version = optional_value<int64_t>(format, "sharded_backend_version").value_or(1);
    if (backend != "torch_dist" || version != 1) {
      fail("the format is {} version {}; only torch_dist version 1 is supported", backend, version);
    }
  });
}

std::vector<StatedSettings> trainer_settings(const fs::path& folder, const DcpCheckpoint& dcp) {
  std::vector<StatedSettings> settings;
  if (const fs::path file = folder / kRunConfigFile; is_present(file)) {
    settings.push_back(settings_from_run_config(read_file(file, kMiB), file.string()));
  }
  if (auto stated = verl_settings(folder)) settings.push_back(std::move(*stated));
  const std::string origin = "the args saved in " + folder.string();
  if (const auto args = dcp.objects.find(kArgsKey); args != dcp.objects.end()) {
    const auto& [blob, offset, length] = args->second;
    settings.push_back(settings_from_args(read_torch_object(*blob, offset, length), origin));
    return settings;
  }
  DcpObject common;
  if (const fs::path file = folder / kCommonStateFile; is_present(file)) {
    common.blob = open_blob(file);
    common.length = common.blob->size();
  } else if (const auto object = dcp.objects.find(kCommonStateKey); object != dcp.objects.end()) {
    common = object->second;
  } else {
    return settings;
  }
  const Json state = read_torch_object(*common.blob, common.offset, common.length);
  if (const Json* args =
          find_value(state.is_array() && state.size() == 1 ? state[0] : state, "args")) {
    settings.push_back(settings_from_args(*args, origin));
  }
  return settings;
}

void leave_out_padding(const Embedding& embedding, int64_t vocab,
                       std::span<const StatedSettings> trainer, Checkpoint& checkpoint) {
  if (embedding.rows <= vocab) return;
  in_context(checkpoint.path.string(),
             [&] { check_embedding(embedding, vocab, trainer, checkpoint); });
  checkpoint.details["padded vocabulary"] = std::to_string(embedding.rows);
  checkpoint.notes.push_back(
      fmt::format("the vocabulary has {} tokens; the {} further rows are left out as padding",
                  vocab, embedding.rows - vocab));
}

// Megatron saves one chunk of it for each tensor parallel rank.
Embedding stored_embedding(const Model& model, const Container& tensors,
                           const MegatronOptions& options) {
  const auto found = tensors.find(options.prefix + megatron_embedding_key(model, options.rootless));
  const int64_t chunks = found == tensors.end() ? 1 : std::ssize(found->second.chunks);
  return {std::max(options.embedding_rows, options.head_rows), std::max<int64_t>(chunks, 1)};
}

void note_trainer_state(bool optimizer, Checkpoint& checkpoint) {
  if (optimizer) checkpoint.left_behind.emplace_back("the optimizer state");
  if (const auto number = numbered(checkpoint.details.at("iteration"), "iter_"); number > 0) {
    checkpoint.left_behind.push_back(
        fmt::format("the iteration, {}; training from the output starts at 0", *number));
  }
}

// Works out the model, and adds the tokenizer to the checkpoint.
MegatronModel describe(const MegatronIteration& iteration,
                       const std::vector<StatedSettings>& trainer, const Supplied& supplied,
                       Container& tensors, Checkpoint& checkpoint) {
  const auto carried = std::ranges::find_if(iteration.config_folders, [](const fs::path& place) {
    return is_present(place / kConfigFile);
  });
  const fs::path carried_folder = carried == iteration.config_folders.end() ? "" : *carried;
  auto own = carried_folder.empty() ? std::nullopt : read_config_in(carried_folder);
  const auto fit = [&](Json& config) {
    in_context(iteration.folder.string(),
               [&] { fit_megatron_head(trainer, config, tensors, checkpoint); });
  };
  if (own && supplied.config && !stated_head(own->values).replaces())
    copy_head(supplied.config->values, own->values);
  // First, since a critic is untied whatever the config that it started from says.
  if (own && has_family(own->values) && supplied.prefer != Prefer::kConfig) fit(own->values);
  auto config = merge_configs(own, supplied, checkpoint.notes);
  if (config && has_family(config->values)) fit(config->values);
  MegatronModel resolved = in_context(iteration.folder.string(), [&] {
    return resolve_megatron_model(trainer, config, supplied.prefer);
  });
  if (config) copy_head(config->values, resolved.config);
  fit(resolved.config);
  read_score_keys(resolved.config, resolved.settings);
  checkpoint.notes.insert(checkpoint.notes.end(), resolved.notes.begin(), resolved.notes.end());

  std::vector<fs::path> places = supplied.beside({carried_folder});
  places.insert(places.begin(), iteration.tokenizer_folders.begin(),
                iteration.tokenizer_folders.end());
  add_companions(places, checkpoint);
  return resolved;
}

// A family without MTP has nowhere to put layers that were trained beside it.
void set_aside_foreign_mtp(const Settings& settings, const Supplied& supplied, Container& tensors,
                           Checkpoint& checkpoint) {
  if (can_have_mtp(settings)) return;
  const auto count =
      std::erase_if(tensors, [](const auto& entry) { return is_mtp_key(entry.first); });
  if (count == 0) return;
  if (supplied.prefer != Prefer::kConfig) {
    fail(
        "{} holds trained {} layers (mtp.layers), which {} has no place for. To leave them out, "
        "pass --prefer config",
        checkpoint.path.string(), kMtpRule, settings.family->model_type);
  }
  checkpoint.set_aside[std::string(kMtpRule)] = static_cast<int64_t>(count);
  checkpoint.notes.push_back(fmt::format("{} (mtp.layers) is set aside", kMtpRule));
}

void open_torch_dist(const MegatronIteration& iteration, const Supplied& supplied,
                     Checkpoint& checkpoint) {
  const fs::path& folder = iteration.folder;
  check_format(folder);
  DcpCheckpoint dcp =
      read_dcp(folder, [](std::string_view key) { return megatron_set_aside_rule(key).empty(); });
  refuse_bridge_adapter(folder, dcp.tensors);
  for (const std::string& key : dcp.unwanted) {
    ++checkpoint.set_aside[std::string(megatron_set_aside_rule(key))];
  }
  if (!dcp.objects.empty()) checkpoint.set_aside["trainer state"] += std::ssize(dcp.objects);
  note_trainer_state(checkpoint.set_aside.contains(std::string(kOptimizerRule)), checkpoint);

  const std::vector<StatedSettings> trainer = trainer_settings(folder, dcp);
  add_nemo_rl_head(folder, dcp.tensors, checkpoint);
  const MegatronModel resolved = describe(iteration, trainer, supplied, dcp.tensors, checkpoint);
  set_aside_foreign_mtp(resolved.settings, supplied, dcp.tensors, checkpoint);
  const auto has = [&](std::string_view key) {
    return dcp.tensors.contains(key) || dcp.tensors.contains(fmt::format("module.{}", key));
  };
  const auto model = std::make_shared<const Model>(
      with_megatron_mtp(with_held_towers(resolved.settings, has), has));
  const MegatronOptions options = detect_megatron_options(*model, [&](std::string_view key) {
    const auto found = dcp.tensors.find(key);
    return found == dcp.tensors.end() ? nullptr : &found->second.shape;
  });
  checkpoint.layer_keys = options.layer_keys;
  checkpoint.config = std::make_shared<Json>(resolved.config);
  leave_out_padding(stored_embedding(*model, dcp.tensors, options), model->settings()[kVocab],
                    trainer, checkpoint);
  const Layout layout =
      in_context(folder.string(), [&] { return megatron_layout(*model, options); });
  bind_checkpoint(checkpoint, model, resolved.config, layout, std::move(dcp.tensors),
                  supplied.tolerant);
}

void open_modules(const MegatronIteration& iteration, const Supplied& supplied,
                  Checkpoint& checkpoint) {
  const fs::path& folder = iteration.folder;
  checkpoint.details["format"] = "fsdp_dtensor";
  DcpCheckpoint dcp = read_megatron_modules(folder, checkpoint);
  note_trainer_state(checkpoint.set_aside.contains(std::string(kOptimizerRule)), checkpoint);
  const std::vector<StatedSettings> trainer = trainer_settings(folder, dcp);
  const TensorRanks ranks =
      in_context(folder.string(), [&] { return stated_tensor_ranks(trainer); });
  const MegatronModel resolved = describe(iteration, trainer, supplied, dcp.tensors, checkpoint);
  checkpoint.config = std::make_shared<Json>(resolved.config);
  set_aside_foreign_mtp(resolved.settings, supplied, dcp.tensors, checkpoint);
  const auto has = [&](std::string_view key) { return dcp.tensors.contains(key); };
  const auto model = std::make_shared<const Model>(
      with_megatron_mtp(with_held_towers(resolved.settings, has), has));

  TensorHeaders headers;
  const Layout layout = in_context(folder.string(), [&] {
    const auto joined = join_sections(megatron_family(*model), dcp.tensors);
    for (const auto& [name, tensor] : dcp.tensors) headers[name] = {tensor.dtype, tensor.shape};
    const auto sectioned = [&](std::string_view name) { return joined.contains(name); };
    return megatron_modules_layout(*model, headers, sectioned, ranks);
  });
  leave_out_padding({embedding_rows({}, headers), std::max<int64_t>(ranks.dense.value_or(1), 1)},
                    model->settings()[kVocab], trainer, checkpoint);
  bind_checkpoint(checkpoint, model, resolved.config, layout, std::move(dcp.tensors),
                  supplied.tolerant);
}

bool holds_modules(const fs::path& folder) {
  return is_present(folder / kDcpIndexFile) && !is_present(folder / kMegatronMarkerFile) &&
         has_megatron_modules(folder);
}

void open_legacy(const MegatronIteration& iteration, const Supplied& supplied,
                 Checkpoint& checkpoint) {
  const LegacyIteration legacy(iteration.folder);
  const std::vector trainer = {
      settings_from_args(legacy.args(), "the args saved in " + iteration.folder.string())};
  Container ends = legacy.ends();
  const MegatronModel resolved = describe(iteration, trainer, supplied, ends, checkpoint);
  checkpoint.details["format"] = "a file for each rank";
  checkpoint.config = std::make_shared<Json>(resolved.config);
  leave_out_padding(legacy.embedding(), resolved.settings[kVocab], trainer, checkpoint);
  note_trainer_state(legacy.has_optimizer(), checkpoint);
  checkpoint = legacy.join(with_held_mtp(
      {std::make_shared<const Model>(resolved.settings), checkpoint}, legacy.names()));
}

}  // namespace

Checkpoint open_megatron(const SavedModel& saved, const Supplied& supplied) {
  const MegatronIteration iteration = iteration_of(saved);
  const fs::path& folder = iteration.folder;
  if (supplied.carry) {
    fail("{} is Megatron's, so it needs its family and cannot be carried", folder.string());
  }
  Checkpoint checkpoint;
  checkpoint.path = folder;
  checkpoint.layout = "megatron";
  checkpoint.details["iteration"] = fs::canonical(folder).filename().string();
  const auto open_distributed = holds_modules(folder) ? open_modules : open_torch_dist;
  (is_legacy_iteration(folder) ? open_legacy : open_distributed)(iteration, supplied, checkpoint);
  share_vocabulary_with_mtp(checkpoint, iteration.config_folders, supplied);
  spell_mtp_like_base(checkpoint, supplied);
  return checkpoint;
}

}  // namespace reloom

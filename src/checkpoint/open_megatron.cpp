#include "checkpoint/companions.h"
#include "checkpoint/folder.h"
#include "checkpoint/megatron_legacy.h"
#include "checkpoint/megatron_run.h"
#include "checkpoint/opening.h"
#include "containers/dcp.h"
#include "containers/torch_archive.h"
#include "layouts/megatron/layout.h"
#include "layouts/mtp.h"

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
    settings.push_back(settings_from_args(*args, "the args saved in " + folder.string()));
  }
  return settings;
}

// Rows past the vocabulary are dropped, so they had better not be tokens added in training.
void check_padding(int64_t rows, int64_t vocab, bool trainer_spoke, Checkpoint& checkpoint) {
  constexpr int64_t kMostPadding = int64_t{128} * 64;  // Megatron's multiple, at TP 64.

  if (rows <= vocab) return;
  if (const int64_t token = highest_added_token(checkpoint.companions);
      token >= vocab && token < rows) {
    fail(
        "{}: the tokenizer has token {}, but vocab_size is {}, so that token's row would be "
        "dropped as padding. Give a --config with the vocab_size that was trained, at most {}",
        checkpoint.path.string(), token, vocab, rows);
  }
  if (!trainer_spoke && rows - vocab >= kMostPadding) {
    fail(
        "{}: the embedding has {} rows, too many to be padding for a vocab_size of {}. Give a "
        "--config with the vocab_size that was trained",
        checkpoint.path.string(), rows, vocab);
  }
  checkpoint.details["padded vocabulary"] = std::to_string(rows);
  checkpoint.notes.push_back(fmt::format(
      "{}the vocabulary has {} tokens; the {} further rows are left out as padding{}",
      trainer_spoke ? "" : "warning: ", vocab, rows - vocab,
      trainer_spoke ? "" : ". If training added tokens, raise vocab_size in the config"));
}

// Works out the model, and adds the tokenizer to the checkpoint.
MegatronModel describe(const MegatronIteration& iteration,
                       const std::vector<StatedSettings>& trainer, const Supplied& supplied,
                       Checkpoint& checkpoint) {
  const auto carried = std::ranges::find_if(iteration.config_folders, [](const fs::path& place) {
    return is_present(place / kConfigFile);
  });
  const fs::path carried_folder = carried == iteration.config_folders.end() ? "" : *carried;
  const auto config =
      merge_configs(carried_folder.empty() ? std::nullopt : read_config_in(carried_folder),
                    supplied, checkpoint.notes);
  MegatronModel resolved = in_context(iteration.folder.string(), [&] {
    return resolve_megatron_model(trainer, config, supplied.prefer);
  });
  checkpoint.notes.insert(checkpoint.notes.end(), resolved.notes.begin(), resolved.notes.end());

  std::vector<fs::path> places = supplied.beside({carried_folder});
  places.insert(places.begin(), iteration.tokenizer_folders.begin(),
                iteration.tokenizer_folders.end());
  add_companions(places, checkpoint);
  return resolved;
}

std::string_view rule_for(std::string_view key) {
  const std::string_view rule = megatron_set_aside_rule(key);
  const bool mtp = key.starts_with("mtp.layers.") || key.starts_with("module.mtp.layers.");
  return rule.empty() && mtp ? kMtpRule : rule;
}

void open_torch_dist(const MegatronIteration& iteration, const Supplied& supplied,
                     Checkpoint& checkpoint) {
  const fs::path& folder = iteration.folder;
  check_format(folder);
  DcpCheckpoint dcp = read_dcp(folder, [](std::string_view key) { return rule_for(key).empty(); });
  for (const std::string& key : dcp.unwanted) ++checkpoint.set_aside[std::string(rule_for(key))];
  if (checkpoint.set_aside.contains(std::string(kMtpRule))) {
    checkpoint.notes.push_back(fmt::format("{} (mtp.layers) is set aside", kMtpRule));
  }
  if (!dcp.objects.empty()) checkpoint.set_aside["trainer state"] += std::ssize(dcp.objects);

  const std::vector<StatedSettings> trainer = trainer_settings(folder, dcp);
  const MegatronModel resolved = describe(iteration, trainer, supplied, checkpoint);
  const auto model = std::make_shared<const Model>(resolved.architecture);
  const MegatronOptions options = detect_megatron_options(*model, [&](std::string_view key) {
    const auto found = dcp.tensors.find(key);
    return found == dcp.tensors.end() ? nullptr : &found->second.shape;
  });
  checkpoint.layer_keys = options.layer_keys;
  check_padding(std::max(options.embedding_rows, options.head_rows), model->architecture().vocab,
                !trainer.empty(), checkpoint);
  const Layout layout =
      in_context(folder.string(), [&] { return megatron_layout(*model, options); });
  bind_checkpoint(checkpoint, model, resolved.config, layout, std::move(dcp.tensors),
                  supplied.tolerant);
}

void open_legacy(const MegatronIteration& iteration, const Supplied& supplied,
                 Checkpoint& checkpoint) {
  const LegacyIteration legacy(iteration.folder);
  const StatedSettings args =
      settings_from_args(legacy.args(), "the args saved in " + iteration.folder.string());
  const MegatronModel resolved = describe(iteration, {args}, supplied, checkpoint);
  check_padding(legacy.padded_vocab(), resolved.architecture.vocab, true, checkpoint);
  checkpoint.details["format"] = "a file for each rank";
  checkpoint.config = std::make_shared<Json>(resolved.config);
  checkpoint = legacy.join({std::make_shared<const Model>(resolved.architecture), checkpoint});
}

}  // namespace

std::optional<Checkpoint> open_megatron(const fs::path& path, const Supplied& supplied) {
  const std::optional<MegatronIteration> iteration = find_megatron_iteration(path);
  if (!iteration) return std::nullopt;
  const fs::path& folder = iteration->folder;
  Checkpoint checkpoint;
  checkpoint.path = folder;
  checkpoint.layout = "megatron";
  checkpoint.details["iteration"] = fs::canonical(folder).filename().string();
  if (!iteration->reason.empty()) {
    checkpoint.notes.push_back(fmt::format("using {} ({})", folder.string(), iteration->reason));
  }
  (is_legacy_iteration(folder) ? open_legacy : open_torch_dist)(*iteration, supplied, checkpoint);
  return checkpoint;
}

}  // namespace reloom

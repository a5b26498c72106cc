#include "base/text.h"
#include "checkpoint/calibration.h"
#include "checkpoint/companions.h"
#include "checkpoint/folder.h"
#include "checkpoint/modelopt_file.h"
#include "containers/safetensors.h"
#include "layouts/expert_orientation.h"
#include "layouts/hf.h"
#include "layouts/hooked.h"
#include "layouts/idle.h"
#include "layouts/mtp.h"
#include "layouts/openai.h"
#include "layouts/towers.h"
#include "models/carried.h"
#include "models/config.h"
#include "models/modules/decoder.h"
#include "models/quantization.h"
#include "open/carrying.h"
#include "open/gptq_folders.h"
#include "open/heads.h"
#include "open/missing_files.h"
#include "open/opening.h"
#include "open/state_names.h"
#include "open/unindexed.h"

namespace reloom {
namespace {

std::vector<fs::path> weight_files(const fs::path& folder) {
  std::vector<fs::path> files;
  for (const std::string& name : list_folder(folder)) {
    if (name.starts_with("model") && name.ends_with(".safetensors")) files.push_back(folder / name);
  }
  if (const auto own = files.empty() ? gptq_weights_file(folder) : std::nullopt) files = {*own};
  return files;
}

Container read_weights(const fs::path& folder) {
  const fs::path single = folder / kSingleWeightsFile;
  Container container = read_safetensors_folder(folder);
  const auto in_single = [&](const Container::value_type& entry) {
    return fs::path(entry.second.chunks.front().blob->name()).filename() == kSingleWeightsFile;
  };
  // transformers would take the single file, and engines the index.
  if (is_present(single) && !container.empty() && std::ranges::none_of(container, in_single)) {
    fail("{} holds two sets of weights: {}, and the shards that {} lists. Remove the stale one",
         folder.string(), kSingleWeightsFile, kIndexFile);
  }
  return container;
}

// OpenAI's config, restated for Hugging Face. A carried config adds what it has no place for.
StatedSettings translate_openai(const StatedSettings& own, const fs::path& folder) {
  const Json stated = in_context(own.origin, [&] { return hf_config_from_openai(own.values); });
  const auto carried = read_config_in(folder / kCarriedFolder);
  if (!carried) return {own.origin, stated};
  Settings settings = read_config(stated);
  settings.set(kMaxPositions, in_context(carried->origin, [&] {
                 return read_config(carried->values);
               })[kMaxPositions]);
  return {own.origin, write_config(settings, carried->values)};
}

// HookedTransformer's config leaves out which biases and ties the model has, so the carried one or
// the supplied one describes it, and must agree. Gives the carried one.
std::optional<StatedSettings> check_hooked(const StatedSettings& own, const fs::path& folder,
                                           const Supplied& supplied) {
  auto carried = read_config_in(folder / kCarriedFolder);
  const auto& other = carried ? carried : supplied.config;
  if (!other) {
    fail("{} has no {}/{}; give the model's Hugging Face config with --config", folder.string(),
         kCarriedFolder, kConfigFile);
  }
  const Model model = in_context(other->origin, [&] { return Model(read_config(other->values)); });
  in_context(own.origin, [&] { check_hooked_config(own.values, model, other->origin); });
  return carried;
}

// A value in a bias that the model lacks would be lost.
void check_absent_biases(const Layout& layout, const Container& container) {
  for (const StoredTensor& tensor : layout) {
    if (!is_all_padding(tensor)) continue;
    const auto found = container.find(tensor.name);
    if (found == container.end() || holds_only_zeros(found->second)) continue;
    fail(
        "tensor {} is not all zeros, but this model has no such bias. It was trained or processed "
        "in HookedTransformer, and no other layout can hold the result",
        tensor.name);
  }
}

Layout detect_layout(const Model& model, const HasTensor& has, std::string& name) {
  if (has("embedding.weight") || has("block.0.attn.qkv.weight")) {
    name = "openai";
    return openai_layout(model);
  }
  if (has("embed.W_E") || has("blocks.0.attn.W_Q")) {
    name = "hooked";
    hooked_config(model);  // Refuses what HookedTransformer cannot have computed.
    return hooked_layout(model, !has("blocks.0.attn.W_K"));
  }
  StoredHfLayout stored = stored_hf_layout(model, has);
  name = stored.automodel ? "automodel" : "hf";
  return std::move(stored.layout);
}

void note_progress(Checkpoint& checkpoint) {
  if (std::ranges::any_of(list_folder(checkpoint.path), is_progress)) {
    checkpoint.left_behind.emplace_back(
        "the optimizer state and the iteration; training from the output starts at 0");
  }
}

void open_carried(Json config, Container container, const std::string& reason,
                  const Supplied& supplied, bool named, Checkpoint& checkpoint) {
  const fs::path& folder = checkpoint.path;
  checkpoint.layout = "hf";
  require_every_shard(folder, container);
  add_unindexed_weights({}, {.leaves_rest = named}, container, checkpoint);
  note_progress(checkpoint);
  bind_carried(checkpoint, std::move(config), std::move(container), SavedBy::kExport, reason,
               supplied);
  add_companions(supplied.beside({folder}), checkpoint, folder);
}

}  // namespace

void set_aside_non_weights(Container& container, Checkpoint& checkpoint) {
  std::erase_if(container, [&](const auto& entry) {
    std::string_view rule = hf_set_aside_rule(entry.first);
    if (rule.empty()) rule = hooked_set_aside_rule(entry.first);
    if (!rule.empty()) ++checkpoint.set_aside[std::string(rule)];
    return !rule.empty();
  });
}

bool is_safetensors_folder(const fs::path& folder) {
  return is_present(folder / kIndexFile) || !weight_files(folder).empty();
}

bool has_current_index(const fs::path& folder) {
  if (!is_present(folder / kIndexFile)) return false;
  if (!is_present(folder / kSingleWeightsFile)) return true;
  const Json files = read_json_object(folder / kIndexFile).value("weight_map", Json::object());
  return std::any_of(files.begin(), files.end(), [&](const Json& file) {
    return !file.is_string() || is_present(path_inside(folder, file.get<std::string>()));
  });
}

Container read_safetensors_folder(const fs::path& folder) {
  if (has_current_index(folder)) return read_sharded_safetensors(folder / kIndexFile);
  const fs::path single = folder / kSingleWeightsFile;
  return read_safetensors_files(is_present(single) ? std::vector{single} : weight_files(folder));
}

std::string lack_in_safetensors_folder(const fs::path& folder) {
  const FileStamps unrecorded;
  try {
    if (has_current_index(folder)) {
      for (const Json& file : read_json_object(folder / kIndexFile).value("weight_map", Json())) {
        const auto name = json_as<std::string>(file, "weight_map");
        if (!is_present(path_inside(folder, name))) return "it lacks " + name;
      }
    }
    require_every_shard(folder, read_safetensors_folder(folder));
  } catch (const SystemError&) {
    throw;  // The files may be fine.
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

bool has_fetched_weights(const fs::path& folder) {
  return is_safetensors_folder(folder) &&
         std::ranges::any_of(list_folder(folder), [&](const std::string& name) {
           const bool counts = name.starts_with("model") || is_present(folder / kIndexFile);
           return counts && name.ends_with(".safetensors") && !is_lfs_pointer(folder / name);
         });
}

Checkpoint open_safetensors_folder(const fs::path& folder, const Supplied& supplied, bool named) {
  Checkpoint checkpoint;
  checkpoint.path = folder;
  std::optional<StatedSettings> own = read_config_in(folder);
  const bool renamed = own && (is_hooked_config(own->values) || is_openai_config(own->values));
  if (own && is_hooked_config(own->values)) own = check_hooked(*own, folder, supplied);
  if (own && is_openai_config(own->values)) own = translate_openai(*own, folder);
  auto config = merge_configs(own, supplied, checkpoint.notes);
  if (!config) {
    fail("{} has no {}; give the model's with --config", folder.string(), kConfigFile);
  }
  StatedSettings& describing = own ? *own : *config;
  Container container = read_weights(folder);
  if (holds_codes(container)) adopt_modelopt_file(folder, describing.values);
  in_context(folder.string(), [&] { take_gptq_settings(folder, container, describing.values); });
  if (is_present(folder / kIndexFile) && !has_current_index(folder)) {
    checkpoint.notes.push_back(
        fmt::format("read {}, since none of the shards that {} lists is there", kSingleWeightsFile,
                    kIndexFile));
  }
  if (!named && !renamed) add_head_file(folder, container, checkpoint);
  std::string reason = reason_to_carry(*config, supplied);
  if (reason.empty()) reason = reason_to_carry_head(container);
  // A supplied config may be that of the quantized model that training started from.
  if (!own) drop_stale_quantization(container, config->values, checkpoint);
  if (reason.empty()) reason = reason_not_to_decode(folder, container, describing, config->values);
  if (!reason.empty()) {
    if (renamed) {
      fail("{} does not have Hugging Face's names, so it needs its family and cannot be carried",
           folder.string());
    }
    Json settings = config->values;
    take_quantization(describing.values, settings);
    open_carried(std::move(settings), std::move(container), reason, supplied, named, checkpoint);
    return checkpoint;
  }
  Settings stated = in_context(config->origin, [&] { return read_config(config->values); });
  // Which tensors are quantized, their names and dtypes tell.
  const auto declared =
      in_context(describing.origin, [&] { return read_codecs(describing.values, *stated.family); });

  std::error_code no_base;
  const bool is_base = fs::equivalent(supplied.folder, folder, no_base);
  add_unindexed_weights(stated, {.takes_mtp = is_base, .leaves_rest = named}, container,
                        checkpoint);
  if (!renamed) {
    fit_names(stated, *config, container, checkpoint);
    fit_head(config->values, container, checkpoint, supplied.tolerant);
    stated = read_config(config->values);
  }
  Json settings = config->values;
  if (!std::ranges::all_of(declared, &Codec::needs_rows)) {
    take_quantization(describing.values, settings);
  }
  take_calibration(declared, container, checkpoint);
  set_aside_non_weights(container, checkpoint);
  const auto has = [&](std::string_view name) { return holds_tensor(declared, container, name); };
  const auto model = in_context(config->origin, [&] {
    return std::make_shared<const Model>(with_stored_mtp(with_held_towers(stated, has), has));
  });
  Layout layout = detect_layout(*model, has, checkpoint.layout);
  orient_stored_experts(*model, shapes_in(container), layout);
  attach_codecs(declared, container, layout);
  set_aside_zero_biases(layout, container, checkpoint);

  note_progress(checkpoint);
  const bool carries = checkpoint.layout != "hf";
  add_companions(supplied.beside({folder, carries ? folder / kCarriedFolder : ""}), checkpoint);
  bind_checkpoint(checkpoint, model, settings, layout, std::move(container), supplied.tolerant);
  if (checkpoint.layout == "hooked") {
    in_context(folder.string(),
               [&] { check_absent_biases(layout, checkpoint.source->container()); });
  } else if (const auto idle = std::ranges::count_if(layout, is_all_padding); idle > 0) {
    checkpoint.set_aside[std::string(kIdleRule)] = idle;
    checkpoint.notes.push_back(fmt::format(
        "{} tensors are set aside, as transformers does: the {} of layers that share another's. "
        "--carry keeps them",
        idle, kIdleRule));
  }
  return checkpoint;
}

}  // namespace reloom

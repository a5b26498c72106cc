#include "base/text.h"
#include "checkpoint/companions.h"
#include "checkpoint/folder.h"
#include "checkpoint/opening.h"
#include "containers/safetensors.h"
#include "layouts/hf.h"
#include "layouts/openai.h"
#include "models/config.h"

namespace reloom {
namespace {

std::vector<fs::path> weight_files(const fs::path& folder) {
  std::vector<fs::path> files;
  for (const std::string& name : list_folder(folder)) {
    if (name.starts_with("model") && name.ends_with(".safetensors")) files.push_back(folder / name);
  }
  return files;
}

Container read_weights(const fs::path& folder) {
  const fs::path single = folder / kSingleWeightsFile;
  if (!is_present(folder / kIndexFile)) {
    return read_safetensors_files(is_present(single) ? std::vector{single} : weight_files(folder));
  }
  Container container = read_sharded_safetensors(folder / kIndexFile);
  const auto in_single = [&](const Container::value_type& entry) {
    return fs::path(entry.second.chunks.front().blob->name()).filename() == kSingleWeightsFile;
  };
  // transformers would take the single file, and engines the index.
  if (is_present(single) && std::ranges::none_of(container, in_single)) {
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
  Architecture architecture = read_architecture(stated);
  architecture.max_positions =
      in_context(carried->origin, [&] { return read_architecture(carried->values); }).max_positions;
  return {own.origin, write_config(architecture, carried->values)};
}

}  // namespace

bool is_safetensors_folder(const fs::path& folder) {
  return is_present(folder / kIndexFile) || !weight_files(folder).empty();
}

Checkpoint open_safetensors_folder(const fs::path& folder, const Supplied& supplied) {
  Checkpoint checkpoint;
  checkpoint.path = folder;
  std::optional<StatedSettings> own = read_config_in(folder);
  if (own && is_openai_config(own->values)) own = translate_openai(*own, folder);
  const auto config = merge_configs(own, supplied, checkpoint.notes);
  if (!config) {
    fail("{} has no {}; give the model's with --config", folder.string(), kConfigFile);
  }
  const auto model = in_context(config->origin, [&] {
    return std::make_shared<const Model>(read_architecture(config->values));
  });
  const StatedSettings& describing = own ? *own : *config;
  // Only to refuse other quantizations early: which tensors are MXFP4, their names tell.
  in_context(describing.origin, [&] { declares_mxfp4(describing.values, model->architecture()); });

  Container container = read_weights(folder);
  std::erase_if(container, [&](const auto& entry) {
    const std::string_view rule = hf_set_aside_rule(entry.first);
    if (!rule.empty()) ++checkpoint.set_aside[std::string(rule)];
    return !rule.empty();
  });
  const auto has = [&](std::string_view name) { return container.contains(name); };
  const bool openai = has("embedding.weight") || has("block.0.attn.qkv.weight");
  checkpoint.layout = openai ? "openai" : "hf";
  const Layout layout =
      openai ? openai_layout(*model) : hf_layout(*model, detect_hf_options(*model, has));

  add_companions(supplied.beside({folder, openai ? folder / kCarriedFolder : ""}), checkpoint);
  bind_checkpoint(checkpoint, model, config->values, layout, std::move(container),
                  supplied.tolerant);
  return checkpoint;
}

}  // namespace reloom

#include "api/state.h"
#include "base/file.h"
#include "base/json.h"
#include "models/presets.h"
#include "open/open.h"
#include "open/sample.h"
#include "save/arrangement.h"
#include "save/save.h"

namespace reloom {

std::string version() { return RELOOM_VERSION; }

Weights::Weights(std::shared_ptr<const State> state) : state_(std::move(state)) {}

Weights Weights::open(const fs::path& path, const OpenOptions& options) {
  return public_call([&] {
    OpenOptions chosen = options;
    if (const auto& like = options.like; like && !options.config) {
      // One of the release's files, such as its index, would be read as a config.
      chosen.config = is_file(*like) ? fs::absolute(*like).parent_path() : *like;
      if (chosen.prefer.empty()) chosen.prefer = "checkpoint";
    }
    return WeightsAccess::make(open_checkpoint(path, chosen));
  });
}

std::string Weights::config() const { return json_text(*state_->checkpoint.config); }

std::vector<std::string> Weights::notes() const { return state_->checkpoint.notes; }

std::vector<TensorInfo> Weights::stored_tensors() const {
  std::vector<TensorInfo> tensors;
  for (const auto& [name, tensor] : state_->checkpoint.source->container()) {
    tensors.push_back({name, std::string(name_of(tensor.dtype)),
                       state_->checkpoint.long_shapes.of(name, tensor.shape)});
  }
  return tensors;
}

std::vector<std::string> Weights::megatron_args() const {
  const Checkpoint& checkpoint = state_->checkpoint;
  const Model& model = checkpoint.model();
  std::ignore = model.family("listing Megatron's flags");
  MegatronLaunch launch;
  launch.layer_keys = default_layer_keys(model, launch.flavor);
  // Singleton keys need no flag: Megatron follows the checkpoint's own mark.
  if (checkpoint.layer_keys == LayerKeys::kPerLayer ||
      checkpoint.layer_keys == LayerKeys::kUndoubled) {
    launch.layer_keys = *checkpoint.layer_keys;
  }
  launch.dtype = main_dtype(*checkpoint.source);
  check_has_flags(model, launch);
  return megatron_flags(model, launch);
}

SaveReport Weights::save(const fs::path& destination, const Target& target,
                         const SaveOptions& options, const RunOptions& run) const {
  return WeightsAccess::save(*this, destination, target, options, run, SaveStep::kAll);
}

SaveReport WeightsAccess::save(const Weights& weights, const fs::path& destination,
                               const Target& target, const SaveOptions& options,
                               const RunOptions& run, SaveStep step) {
  const Checkpoint* base = options.base ? &checkpoint(*options.base) : nullptr;
  return public_call([&] {
    return save_checkpoint(checkpoint(weights), destination, target, options, run, base, step,
                           release(target));
  });
}

std::vector<std::string> sample_presets() { return preset_names(); }

SaveReport sample(const fs::path& destination, const SampleOptions& sample,
                  const SaveOptions& options, const RunOptions& run) {
  return public_call([&] {
    const Checkpoint checkpoint = sample_checkpoint(sample);
    return save_checkpoint(checkpoint, destination, {.layout = "hf"}, options, run);
  });
}

}  // namespace reloom

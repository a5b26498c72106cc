#pragma once

#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "layouts/megatron/options.h"
#include "models/model.h"
#include "tensor/dtype.h"

namespace reloom {

// How a model is described to Megatron's trainers.

struct Launch;

struct MegatronLaunch {
  MegatronFlavor flavor = MegatronFlavor::kMegatron;
  LayerKeys layer_keys = LayerKeys::kStacked;
  DType dtype = DType::kBF16;
};

// What the model's modules say of it. Flags and run_config.yaml are both written from this.
// Features that the model does not use have no field.
Launch describe_launch(const Model& model, const MegatronLaunch& asked);

// The key scheme that the flavor's own scripts load.
LayerKeys default_layer_keys(const Model& model, MegatronFlavor flavor);

// Throws, naming the setting, if Megatron would compute other logits than the model's, or could
// not be made to load these layer keys.
void check_megatron_can_run(const Model& model, const MegatronLaunch& launch);

// The words of a command line that builds this model and loads these layer keys. Empty if no flags
// would: the launch notes then say why.
std::vector<std::string> megatron_flags(const Model& model, const MegatronLaunch& launch);

// Throws, saying what to use in their place, if no flags would build this model.
void check_has_flags(const Model& model, const MegatronLaunch& launch);

// What the user must know besides the flags, such as a setting that has none.
std::vector<std::string> megatron_launch_notes(const Model& model, const MegatronLaunch& launch);

// The dict in common.pt, spelled as torch_object_archive takes it.
Json megatron_common_state();

// The dict in latest_train_state.pt, spelled likewise. Megatron-Bridge rejects iteration 0 in the
// text tracker, so without this file it cannot load a checkpoint by its root.
Json bridge_train_state();

// The text of Megatron-Bridge's run_config.yaml. `config` is the model's Hugging Face config.
std::string bridge_run_config(const Model& model, const Json& config, const MegatronLaunch& launch);

}  // namespace reloom

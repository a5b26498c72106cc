#include "save/planning.h"

#include "base/json.h"
#include "checkpoint/folder.h"
#include "layouts/mtp.h"
#include "layouts/towers.h"
#include "models/carried.h"
#include "models/family.h"
#include "save/quantizing.h"

namespace reloom {

Json output_config(const Checkpoint& checkpoint, const Arrangement& arrangement) {
  Json config = *checkpoint.config;
  if (checkpoint.model().is_carried()) {
    if (arrangement.states_dtype()) write_dtype(info(arrangement.main_dtype()).torch, config);
    return config;
  }
  require_towers(checkpoint.model());
  write_dtype(info(arrangement.main_dtype()).torch, config);
  write_mtp_count(checkpoint.model(), arrangement.layout(), config);
  config.erase("quantization_config");
  // Kimi-K2.5 declares its own there.
  if (const Settings& settings = checkpoint.model().settings(); is_multimodal(settings)) {
    config[settings.family->config_root].erase("quantization_config");
  }
  if (Json settings = quantization_config(checkpoint.model(), arrangement.layout());
      !settings.is_null()) {
    config["quantization_config"] = std::move(settings);
  }
  return config;
}

void add_hf_files(const Checkpoint& checkpoint, const Arrangement& arrangement,
                  const std::string& prefix, FolderPlan& plan) {
  plan.small_files[prefix + std::string(kConfigFile)] =
      json_text(output_config(checkpoint, arrangement));
  for (const auto& [name, blob] : checkpoint.companions) plan.copies[prefix + name] = blob;
}

}  // namespace reloom

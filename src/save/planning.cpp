#include "save/planning.h"

#include <utility>

#include "base/json.h"
#include "checkpoint/file_kinds.h"
#include "checkpoint/folder.h"
#include "checkpoint/modelopt_file.h"
#include "codecs/dialects/modelopt_settings.h"
#include "layouts/mtp.h"
#include "layouts/towers.h"
#include "models/carried.h"
#include "save/declaring.h"
#include "save/like.h"

namespace reloom {

Json output_config(const Checkpoint& checkpoint, const Arrangement& arrangement) {
  if (const Likeness* likeness = arrangement.likeness()) {
    return likeness->config(checkpoint, arrangement.layout());
  }
  Json config = *checkpoint.config;
  if (arrangement.states_dtype()) write_dtype(info(arrangement.main_dtype()).torch, config);
  if (!checkpoint.model().is_carried()) {
    require_towers(checkpoint.model());
    write_mtp_count(checkpoint.model(), arrangement.layout(), config);
  }
  declare_quantization(checkpoint, arrangement.layout(), config);
  return config;
}

void add_hf_files(const Checkpoint& checkpoint, const Arrangement& arrangement,
                  const std::string& prefix, FolderPlan& plan) {
  const Json config = output_config(checkpoint, arrangement);
  plan.small_files[prefix + std::string(kConfigFile)] = json_text(config);
  if (const Likeness* likeness = arrangement.likeness()) {
    for (const auto& [name, blob] : likeness->companions(checkpoint))
      plan.copies[prefix + name] = blob;
    return;
  }
  const bool as_stored = keeps_quantization(checkpoint, arrangement.layout());
  for (const auto& [name, blob] : checkpoint.companions) {
    if (as_stored || !describes_encoding(name)) plan.copies[prefix + name] = blob;
  }
  const std::string beside = prefix + std::string(kModelOptFile);
  if (auto text = modelopt_file_text(config); text && !plan.copies.contains(beside)) {
    plan.small_files[beside] = std::move(*text);
  }
}

}  // namespace reloom

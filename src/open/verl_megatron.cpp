#include "open/verl_megatron.h"

#include <algorithm>
#include <string>
#include <string_view>

#include "base/json.h"
#include "checkpoint/folder.h"
#include "containers/dcp.h"
#include "layouts/megatron/layout.h"

namespace reloom {
namespace {

// The folder that holds dist_ckpt. Empty for any other name.
fs::path verl_home(const fs::path& folder) {
  const fs::path real = fs::canonical(folder);
  return real.filename() == "dist_ckpt" ? real.parent_path() : "";
}

}  // namespace

std::vector<fs::path> verl_config_folders(const fs::path& folder) {
  const fs::path home = verl_home(folder);
  if (home.empty()) return {folder / "huggingface"};
  return {home / "huggingface", home / "hf_config_and_tokenizer"};
}

std::optional<StatedSettings> verl_settings(const fs::path& folder) {
  fs::path home = verl_home(folder);
  if (home.filename() == "model") home = home.parent_path();
  const fs::path file = home / "transformer_config.json";
  if (home.empty() || !is_present(file)) return std::nullopt;
  return settings_from_fields(read_json_object(file), file.string());
}

bool is_verl_state_alone(const fs::path& folder) {
  if (verl_home(folder).empty() || !is_present(folder / kDcpIndexFile)) return false;
  const FileStamps unrecorded;
  return std::ranges::none_of(
      read_dcp(folder, [](std::string_view) { return false; }).unwanted,
      [](const std::string& key) { return megatron_set_aside_rule(key).empty(); });
}

}  // namespace reloom

#include "open/megatron_keys.h"

#include <algorithm>

#include "base/text.h"
#include "checkpoint/folder.h"
#include "containers/dcp.h"
#include "layouts/megatron/layout.h"
#include "open/saved_model.h"

namespace reloom {
namespace {

std::string_view remedy(const MegatronOptions& stored, const MegatronOptions& asked,
                        std::string_view first_missing) {
  if (stored.layer_keys != asked.layer_keys) {
    return asked.layer_keys == LayerKeys::kPerLayer
               ? "Its layers are stacked, but a list for --moe-layer-freq asks for each by its "
                 "number. Leave that flag out, or convert it with --to slime"
               : "Its layers have keys of their own, which only a list for --moe-layer-freq asks "
                 "for. Pass one, with a 1 for each MoE layer and a 0 for each other";
  }
  if (is_mtp_key(first_missing)) {
    return "Leave out --mtp-num-layers, or convert it with --to slime and a --config that has the "
           "weights of multi-token prediction";
  }
  return "Check the model's flags, or convert it with --to slime";
}

}  // namespace

void check_megatron_keys(const fs::path& path, const Model& model, const KeyRequest& request) {
  const std::optional<SavedModel> iteration = find_saved_model(path);
  if (!iteration || !is_present(iteration->folder / kDcpIndexFile)) return;
  const std::vector<std::string> keys =
      read_dcp(iteration->folder, [](std::string_view) { return false; }).unwanted;
  const auto has = [&](std::string_view key) { return std::ranges::binary_search(keys, key); };
  const Dims no_shape;
  const MegatronOptions stored = detect_megatron_options(
      model, [&](std::string_view key) { return has(key) ? &no_shape : nullptr; });

  MegatronOptions asked{
      .layer_keys = request.per_layer ? LayerKeys::kPerLayer : LayerKeys::kStacked,
      .spec = request.transformer_engine ? Spec::kTransformerEngine : Spec::kLocal};
  // Megatron follows the checkpoint's own mark of these.
  if (stored.layer_keys == LayerKeys::kSingleton) asked.layer_keys = LayerKeys::kSingleton;

  std::vector<std::string> missing;
  for (const StoredTensor& tensor : megatron_layout(model, asked)) {
    if (!has(tensor.name)) missing.push_back(tensor.name);
  }
  if (missing.empty()) return;
  fail("{} lacks {}, so those weights would stay random. {}", iteration->folder.string(),
       list_some(missing), remedy(stored, asked, missing.front()));
}

}  // namespace reloom

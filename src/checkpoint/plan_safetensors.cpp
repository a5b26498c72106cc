#include "base/json.h"
#include "checkpoint/folder.h"
#include "checkpoint/folder_plan.h"
#include "containers/safetensors.h"
#include "layouts/hooked.h"
#include "layouts/openai.h"

namespace reloom {
namespace {

using Shard = std::vector<const OutputTensor*>;

std::vector<Shard> split_into_shards(const std::vector<OutputTensor>& tensors, int64_t max_size,
                                     std::span<const int> owners) {
  std::vector<Shard> shards;
  std::map<int, std::pair<size_t, int64_t>> open;  // Each owner's latest shard, and how full it is.
  for (size_t index = 0; index < tensors.size(); ++index) {
    const int64_t size = tensors[index].bytes(tensors[index].stored->shape);
    const auto [entry, is_new] = open.try_emplace(owners.empty() ? 0 : owners[index]);
    auto& [shard, filled] = entry->second;
    if (is_new || size > max_size - filled) {
      entry->second = {shards.size(), 0};
      shards.emplace_back();
    }
    shards[shard].push_back(&tensors[index]);
    filled += size;
  }
  // Wider elements first, so that every tensor is aligned for a reader that maps the file.
  for (Shard& shard : shards) {
    std::ranges::stable_sort(shard, std::greater(),
                             [](const OutputTensor* tensor) { return size_of(tensor->dtype); });
  }
  return shards;
}

}  // namespace

FolderPlan plan_safetensors_folder(const Checkpoint& checkpoint, const Arrangement& arrangement,
                                   int64_t max_shard_size, std::span<const int> owners) {
  const bool openai = arrangement.form() == Arrangement::Form::kOpenAi;
  const std::vector<Shard> shards = split_into_shards(
      arrangement.tensors(), openai ? std::numeric_limits<int64_t>::max() : max_shard_size, owners);
  FolderPlan plan;
  std::vector<SafetensorsShard> index;
  for (const Shard& shard : shards) {
    auto& [file, entries] = index.emplace_back();
    file = shards.size() == 1
               ? std::string(kSingleWeightsFile)
               : fmt::format("model-{:05}-of-{:05}.safetensors", index.size(), shards.size());
    for (const OutputTensor* tensor : shard) {
      entries.push_back({tensor->name(), tensor->dtype, tensor->shape()});
    }
    plan.weights.push_back({file, safetensors_header(entries)});
    for (const OutputTensor* tensor : shard) {
      plan.weights.back().append({tensor, Box::whole(tensor->stored->shape)});
    }
  }
  if (shards.size() > 1) plan.small_files[std::string(kIndexFile)] = safetensors_index(index);
  const bool own_config = openai || arrangement.form() == Arrangement::Form::kHooked;
  if (own_config) {
    const Architecture& architecture = checkpoint.model().architecture();
    plan.small_files[std::string(kConfigFile)] =
        json_text(openai ? openai_config(architecture) : hooked_config(architecture));
  }
  add_hf_files(checkpoint, arrangement, own_config ? fmt::format("{}/", kCarriedFolder) : "", plan);
  return plan;
}

}  // namespace reloom

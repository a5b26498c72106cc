#include "base/json.h"
#include "checkpoint/folder.h"
#include "checkpoint/head_file.h"
#include "containers/safetensors.h"
#include "layouts/hooked.h"
#include "layouts/openai.h"
#include "save/planning.h"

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
    // One task writes all the planes that are encoded together, so they share a file.
    const bool follows = tensors[index].is_by_product();
    int64_t needed = size;
    for (size_t next = index + 1; next < tensors.size() && tensors[next].is_by_product(); ++next) {
      needed += tensors[next].bytes(tensors[next].stored->shape);
    }
    if (is_new || (!follows && needed > max_size - filled)) {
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

// LLaMA-Factory looks for it nowhere but in a file of its own.
Shard take_value_head(std::vector<Shard>& shards) {
  Shard head;
  for (Shard& shard : shards) {
    std::erase_if(shard, [&](const OutputTensor* tensor) {
      const bool taken = tensor->name().starts_with("v_head.");
      if (taken) head.push_back(tensor);
      return taken;
    });
  }
  std::erase_if(shards, [](const Shard& shard) { return shard.empty(); });
  return head;
}

std::string shard_name(size_t number, size_t count, bool automodel) {
  if (count == 1 && !automodel) return std::string(kSingleWeightsFile);
  const std::string rank = automodel ? fmt::format("{}/shard-00001-", kAutomodelFolder) : "";
  return fmt::format("{}model-{:05}-of-{:05}.safetensors", rank, number, count);
}

std::string automodel_file_map(std::span<const SafetensorsShard> shards) {
  Json numbers = Json::object();
  for (size_t index = 0; index < shards.size(); ++index) {
    for (const SafetensorsEntry& entry : shards[index].entries) numbers[entry.name] = index + 1;
  }
  return json_text(numbers);
}

}  // namespace

FolderPlan plan_safetensors_folder(const Checkpoint& checkpoint, const Arrangement& arrangement,
                                   int64_t max_shard_size, std::span<const int> owners) {
  const bool openai = arrangement.form() == Arrangement::Form::kOpenAi;
  const bool automodel = arrangement.form() == Arrangement::Form::kAutomodel;
  std::vector<Shard> shards = split_into_shards(
      arrangement.tensors(), openai ? std::numeric_limits<int64_t>::max() : max_shard_size, owners);
  const bool apart = arrangement.form() == Arrangement::Form::kHf && owners.empty() &&
                     checkpoint.details.contains(std::string(kValueHeadDetail));
  const Shard head = apart ? take_value_head(shards) : Shard();
  FolderPlan plan;
  const auto add_file = [&](const std::string& file, const Shard& shard) {
    std::vector<SafetensorsEntry> entries;
    for (const OutputTensor* tensor : shard) {
      entries.push_back({tensor->name(), tensor->dtype,
                         checkpoint.long_shapes.of(tensor->name(), tensor->shape())});
    }
    plan.weights.push_back({file, safetensors_header(entries, automodel)});
    for (const OutputTensor* tensor : shard) {
      plan.weights.back().append({tensor, Box::whole(tensor->stored->shape)});
    }
    plan.weights.back().link_planes();
    return entries;
  };
  std::vector<SafetensorsShard> index;
  for (const Shard& shard : shards) {
    const std::string file = shard_name(index.size() + 1, shards.size(), automodel);
    index.push_back({file, add_file(file, shard)});
  }
  if (!head.empty()) add_file(std::string(kValueHeadFile), head);
  if (automodel) {
    const std::string settings = fmt::format("{}/{}/", kAutomodelFolder, kAutomodelSettingsFolder);
    plan.small_files[settings + std::string(kAutomodelFileMap)] = automodel_file_map(index);
    add_hf_files(checkpoint, arrangement, settings, plan);
    return plan;
  }
  if (shards.size() > 1) plan.small_files[std::string(kIndexFile)] = safetensors_index(index);
  const bool own_config = openai || arrangement.form() == Arrangement::Form::kHooked;
  if (own_config) {
    const Model& model = checkpoint.model();
    plan.small_files[std::string(kConfigFile)] =
        json_text(openai ? openai_config(model) : hooked_config(model));
  }
  add_hf_files(checkpoint, arrangement, own_config ? fmt::format("{}/", kCarriedFolder) : "", plan);
  return plan;
}

}  // namespace reloom

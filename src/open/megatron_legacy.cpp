#include "open/megatron_legacy.h"

#include "base/text.h"
#include "checkpoint/folder.h"
#include "containers/torch_archive.h"
#include "layouts/megatron/layout.h"
#include "layouts/megatron/shard.h"

namespace reloom {
namespace {

constexpr std::string_view kRankPrefix = "mp_rank_";
constexpr std::string_view kRankFile = "model_optim_rng.pt";

// A hybrid model's pattern may cut itself into stages, with bars. What follows a slash is MTP's.
std::vector<int64_t> stages_in_pattern(const Json& args) {
  const auto pattern = optional_value<std::string>(args, "hybrid_layer_pattern").value_or("");
  std::vector<int64_t> counts = {0};
  for (const char symbol : pattern.substr(0, pattern.find('/'))) {
    if (symbol == '|') {
      counts.push_back(0);
    } else {
      ++counts.back();
    }
  }
  if (counts.size() == 1) counts.clear();
  return counts;
}

MegatronParallel read_parallel(const Json& args) {
  if (find_value(args, "pipeline_model_parallel_layout") != nullptr) {
    fail("'pipeline_model_parallel_layout' is not supported in per-rank files; save as torch_dist");
  }
  const auto flag = [&](std::string_view key) {
    return optional_value<bool>(args, key).value_or(false);
  };
  return {
      .tp = required_value<int64_t>(args, "tensor_model_parallel_size"),
      .pp = required_value<int64_t>(args, "pipeline_model_parallel_size"),
      .ep = optional_value<int64_t>(args, "expert_model_parallel_size").value_or(1),
      .etp = optional_value<int64_t>(args, "expert_tensor_parallel_size"),
      .vpp = optional_value<int64_t>(args, "virtual_pipeline_model_parallel_size").value_or(1),
      .first_stage_layers = optional_value<int64_t>(args, "decoder_first_pipeline_num_layers"),
      .last_stage_layers = optional_value<int64_t>(args, "decoder_last_pipeline_num_layers"),
      .embedding_is_a_layer = flag("account_for_embedding_in_pipeline_split"),
      .loss_is_a_layer = flag("account_for_loss_in_pipeline_split"),
      .stage_layers = stages_in_pattern(args),
  };
}

// The name leaves out PP and EP where they are 1, so only the sizes tell what its numbers are.
std::vector<MegatronPlace> places_of(std::string_view name, const MegatronParallel& parallel,
                                     int layers) {
  const int64_t etp = parallel.etp.value_or(parallel.tp);
  if (etp < 1 || parallel.tp % etp != 0) {
    fail("with an expert TP of {} and a TP of {}, the folders' names do not tell ranks apart", etp,
         parallel.tp);
  }
  std::string_view rest = name.substr(kRankPrefix.size() - 1);
  const auto take = [&](bool present) -> int64_t {
    if (!present) return 0;
    const std::string_view part = rest.substr(0, rest.find('_', 1));
    rest.remove_prefix(part.size());
    return numbered(part, "_").value_or(-1);
  };
  const int64_t tp = take(true);
  const int64_t pp = take(parallel.pp > 1);
  const int64_t ep = take(parallel.ep > 1);
  if (!rest.empty() || std::min({tp, pp, ep}) < 0) {
    fail("the name does not fit the saved TP of {}, PP of {} and EP of {}", parallel.tp,
         parallel.pp, parallel.ep);
  }
  return megatron_places(parallel, layers, tp, pp, ep, tp % etp);
}

}  // namespace

bool is_legacy_iteration(const fs::path& folder) {
  return !is_present(folder / kDcpIndexFile) &&
         std::ranges::any_of(list_folder(folder), [](const std::string& name) {
           return name.starts_with(kRankPrefix) && !name.ends_with(".pt");
         });
}

LegacyIteration::LegacyIteration(const fs::path& folder) : folder_(folder) {
  const auto is_model = [](std::string_view key) {
    return key == "model" || numbered(key, "model");
  };
  const auto is_weight = [](std::string_view name) {
    return megatron_set_aside_rule(name).empty();
  };
  for (const std::string& name : list_folder(folder)) {
    if (!name.starts_with(kRankPrefix)) continue;
    const BlobPtr blob = open_blob(folder / name / kRankFile);
    if (ranks_.empty()) {
      const Json state = read_torch_object(*blob, 0, blob->size());
      in_context(blob->name(), [&] {
        const Json* args = find_value(state, "args");
        if (args == nullptr) fail("it has no args, which alone tell how the ranks share the model");
        // Before that, the rows of q, k and v had another order.
        if (optional_value<double>(state, "checkpoint_version").value_or(0) < 3) {
          fail("its checkpoint_version is below 3.0, which is not supported");
        }
        args_ = *args;
        has_optimizer_ = find_value(state, "optimizer") != nullptr;
        parallel_ = read_parallel(args_);
      });
    }
    ranks_.push_back({name, read_torch_state_dicts(blob, is_model, is_weight)});
  }
}

Embedding LegacyIteration::embedding() const {
  for (const auto& [key, tensors] : ranks_.front().state_dicts) {
    for (const auto& [name, tensor] : tensors) {
      if (!name.ends_with("embedding.word_embeddings.weight") || tensor.shape.empty()) continue;
      return {checked_mul(tensor.shape[0], parallel_.tp), parallel_.tp};
    }
  }
  return {};
}

Container LegacyIteration::ends() const {
  Container found;
  for (const Rank& rank : ranks_) {
    for (const auto& [key, tensors] : rank.state_dicts) {
      for (const auto& entry : tensors) {
        if (entry.first.find("layers.") == std::string::npos) found.insert(entry);
      }
    }
  }
  return found;
}

std::vector<std::string> LegacyIteration::names() const {
  std::vector<std::string> names;
  for (const Rank& rank : ranks_) {
    for (const auto& [key, tensors] : rank.state_dicts) {
      for (const auto& [name, tensor] : tensors) names.push_back(unwrapped_name(name));
    }
  }
  return names;
}

Checkpoint LegacyIteration::join(const ModelDescription& description) const {
  std::vector<LabelledShard> shards;
  std::vector<const Container*> containers;
  const Model& model = *description.model;
  // One chunk's names, since each stage numbers its layers from 0.
  std::vector<std::string> first;
  for (const auto& [key, tensors] : ranks_.front().state_dicts) {
    if (key != "model" && key != "model0") continue;
    for (const auto& [name, tensor] : tensors) first.push_back(unwrapped_name(name));
  }
  const int layers = megatron_layers(model, held_layer_keys(model, first));
  for (const Rank& rank : ranks_) {
    in_context((folder_ / rank.name).string(), [&] {
      const auto places = places_of(rank.name, parallel_, layers);
      for (size_t chunk = 0; chunk < places.size(); ++chunk) {
        const std::string key = places.size() == 1 ? "model" : fmt::format("model{}", chunk);
        const auto found = rank.state_dicts.find(key);
        if (found == rank.state_dicts.end()) fail("it holds no '{}'", key);
        TensorHeaders headers;
        for (const auto& [name, tensor] : found->second)
          headers[name] = {tensor.dtype, tensor.shape};
        shards.push_back({fmt::format("{}, {}", rank.name, key),
                          std::make_shared<Shard>(megatron_shard(model, places[chunk], headers))});
        containers.push_back(&found->second);
      }
    });
  }
  Checkpoint checkpoint = in_context(folder_.string(), [&] {
    return join_shards(description, shards, [&](size_t shard, size_t tensor) {
      const StoredTensor& stored = shards[shard].shard->layout[tensor];
      Chunk chunk = containers[shard]->at(stored.name).chunks.front();
      if (!chunk.strides.empty() && chunk.box.shape != stored.shape) {
        fail("tensor {} is not contiguous", stored.name);
      }
      return chunk;
    });
  });
  for (const Rank& rank : ranks_)
    checkpoint.inputs.push_back(fs::absolute(folder_ / rank.name / kRankFile));
  return checkpoint;
}

}  // namespace reloom

#include "layouts/megatron/records.h"

#include "layouts/megatron/layout.h"

namespace reloom {
namespace {

constexpr int64_t kTensorParallelSlices = 8;

struct Cut {
  Axis axis;
  int64_t parts;
};

Cut cut_for(const Role& role) {
  const int64_t slices = role.is_matrix() ? kTensorParallelSlices : 1;
  switch (role.kind) {
    case Kind::kEmbedding:
    case Kind::kHead:
    case Kind::kQuery:
    case Kind::kQueryUp:
    case Kind::kLatentUp:
    case Kind::kMtpEmbedding:
    case Kind::kMtpMerge:
    case Kind::kMtpHead:
      return {kRow, slices};
    case Kind::kGate:
    case Kind::kSharedGate:
      return {kRow, 2 * slices};
    case Kind::kOutput:
    case Kind::kDown:
    case Kind::kSharedDown:
      return {role.bias ? kRow : kColumn, slices};
    case Kind::kExpertGate:
      return {kRow, 2};
    default:
      return {kRow, 1};
  }
}

void add_slices(Record record, size_t axis, int64_t parts, std::vector<Record>& records) {
  const int64_t size = record.box.shape[axis];
  for (int64_t part = 0; part < parts; ++part) {
    record.box.origin[axis] = size * part / parts;
    record.box.shape[axis] = size * (part + 1) / parts - record.box.origin[axis];
    if (record.box.shape[axis] > 0) records.push_back(record);
  }
}

// Those that make a layer's queries, keys and values.
std::vector<const char*> input_modules(const Model& model) {
  if (!model.architecture().latent) return {"self_attention.linear_qkv"};
  std::vector<const char*> modules = {"input_layernorm", "self_attention.linear_kv_down_proj",
                                      "self_attention.linear_kv_up_proj",
                                      "self_attention.kv_layernorm"};
  if (model.find({Kind::kQuery, 0})) {
    modules.push_back("self_attention.linear_q_proj");
  } else {
    modules.insert(modules.end(),
                   {"self_attention.linear_q_down_proj", "self_attention.linear_q_up_proj",
                    "self_attention.q_layernorm"});
  }
  return modules;
}

}  // namespace

std::vector<Record> megatron_records(const Model& model, const Layout& layout) {
  // A tensor's layer starts with the piece at the origin of its other axes.
  struct Start {
    size_t tensor;
    const Piece* piece;
  };
  std::vector<Start> starts;
  for (size_t index = 0; index < layout.size(); ++index) {
    for (const Piece& piece : layout[index].pieces) {
      const auto* inner = piece.origin.begin() + (layout[index].stacked ? 1 : 0);
      if (std::all_of(inner, piece.origin.end(), [](int64_t at) { return at == 0; })) {
        starts.push_back({index, &piece});
      }
    }
  }
  std::ranges::stable_sort(starts, {}, [](const Start& start) { return start.piece->parameter; });

  std::vector<Record> records;
  for (const auto& [tensor, piece] : starts) {
    Record record{tensor, {piece->origin, layout[tensor].shape}};
    if (layout[tensor].stacked) record.box.shape[0] = 1;
    const Cut cut = cut_for(model[piece->parameter].role);
    const int expert_axis = piece->along[kExpert].axis;
    for (int64_t expert = 0; expert < piece->region[kExpert].size; ++expert) {
      if (expert_axis != Along::kNowhere) {
        record.box.origin[static_cast<size_t>(expert_axis)] = expert;
        record.box.shape[static_cast<size_t>(expert_axis)] = 1;
      }
      add_slices(record, static_cast<size_t>(piece->along[cut.axis].axis), cut.parts, records);
    }
  }
  return records;
}

std::vector<std::string> megatron_extra_state_keys(const Model& model, LayerKeys keys) {
  const Architecture& architecture = model.architecture();
  std::vector<std::string> result = {"decoder.final_layernorm._extra_state/shard_0_1"};
  for (int layer = 0; layer < model.all_layers(); ++layer) {
    const bool mtp = layer >= model.layers();
    const bool stacked = keys == LayerKeys::kStacked && !mtp;
    std::string prefix = stacked ? "decoder.layers." : fmt::format("decoder.layers.{}.", layer);
    const auto add = [&](std::string_view module) {
      result.push_back(fmt::format("{}{}._extra_state/shard_{}_{}", prefix, module,
                                   stacked ? layer : 0, stacked ? model.layers() : 1));
    };
    if (mtp) {
      prefix = fmt::format("mtp.layers.{}.", layer - model.layers());
      for (const char* module : {"enorm", "hnorm", "eh_proj", "final_layernorm"}) add(module);
      prefix += kMtpInnerLayer;
    }
    for (const char* module : input_modules(model)) add(module);
    add("self_attention.core_attention");
    add("self_attention.linear_proj");
    if (architecture.qk_norm) {
      add("self_attention.q_layernorm");
      add("self_attention.k_layernorm");
    }
    if (!model.find({Kind::kRouter, layer})) {
      add("mlp.linear_fc1");
      add("mlp.linear_fc2");
      continue;
    }
    add("pre_mlp_layernorm");
    if (architecture.shared_width > 0) {
      add("mlp.shared_experts.linear_fc1");
      add("mlp.shared_experts.linear_fc2");
    }
    for (int64_t expert = 0; expert < architecture.experts; ++expert) {
      const std::string shard =
          stacked ? fmt::format("{}.{}_{}.{}", layer, expert, model.layers(), architecture.experts)
                  : fmt::format("{}_{}", expert, architecture.experts);
      for (const int linear : {1, 2}) {
        result.push_back(fmt::format("{}mlp.experts.experts.linear_fc{}._extra_state/shard_{}",
                                     prefix, linear, shard));
      }
    }
  }
  return result;
}

}  // namespace reloom

#include "layouts/megatron/shard.h"

#include <algorithm>

#include "layouts/megatron/layout.h"

namespace reloom {
namespace {

Range part_of(int64_t size, const Share& share, std::string_view what) {
  if (share.count < 1 || share.index < 0 || share.index >= share.count) {
    fail("there is no rank {} among {}", share.index, share.count);
  }
  if (size % share.count != 0) {
    fail("{} {} cannot be shared equally among {} ranks", size, what, share.count);
  }
  return {size / share.count * share.index, size / share.count};
}

// What lies in that range of one axis, as a tensor of its own.
StoredTensor slice(const StoredTensor& whole, size_t axis, const Range& range) {
  Box box = Box::whole(whole.shape);
  box.origin[axis] = range.begin;
  box.shape[axis] = range.size;
  return {whole.name, box.shape, whole.pieces_in(box)};
}

using Shapes = std::map<std::string, Dims>;  // By unwrapped name.

class Builder {
 public:
  Builder(const Model& model, const MegatronPlace& place, const Shapes& shapes)
      : model_(model), place_(place), shapes_(shapes) {
    // A pipeline layout may put MTP on any stage, so the names tell. It needs an embedding there.
    const bool mtp =
        model.architecture().mtp_layers > 0 &&
        (shapes.empty() ? place.last
                        : std::ranges::any_of(shapes, is_mtp_key, &Shapes::value_type::first));
    const bool embeds = place.first || mtp;
    if (embeds) {
      add_vocabulary("embedding.word_embeddings.weight", {Kind::kEmbedding});
      layout.back().replica = !place.first;
    }
    for (size_t local = 0; local < place.layers.size(); ++local) {
      const int layer = place.layers[local];
      if (layer < 0 || layer >= model.layers()) {
        fail("the rank has layer {}, but the config has {} layers", layer, model.layers());
      }
      prefix_ = fmt::format("decoder.layers.{}.", local);
      for (const Parameter& parameter : model.parameters()) {
        if (parameter.role.layer == layer) add(parameter.role);
      }
    }
    for (const Parameter& parameter : model.parameters()) {
      if (mtp && model.is_mtp(parameter.role)) add_to_mtp(parameter.role);
    }
    prefix_.clear();
    // With MTP, Megatron puts it on the stage of the last layer, which may not be the last stage.
    const std::string final_norm = "decoder.final_layernorm.weight";
    const bool moves = model.architecture().mtp_layers > 0 && !shapes.empty();
    if (moves ? shapes.contains(final_norm) : place.last) {
      layout.push_back(alone(final_norm, {Kind::kFinalNorm}));
    }
    if (!place.last) return;
    // A tied head is a copy, and only where the embedding is on another stage.
    const bool tied = model.architecture().tied_embeddings;
    if (!tied || !embeds || shapes.contains("output_layer.weight")) {
      add_vocabulary("output_layer.weight", {tied ? Kind::kEmbedding : Kind::kHead});
      layout.back().replica = tied;
    }
  }

  Layout layout;
  std::map<std::string, Dims> declared_shapes;  // Where they are not the layout's.

 private:
  [[nodiscard]] bool has(const std::string& name) const { return shapes_.contains(prefix_ + name); }

  // Transformer Engine's name, unless the rank has the local spec's.
  [[nodiscard]] std::string either(const std::string& engine, const std::string& local) const {
    return has(local) ? local : engine;
  }

  [[nodiscard]] StoredTensor alone(const std::string& name, const Role& role,
                                   const TensorForm& form = {}) const {
    return join_rows(model_, prefix_ + name, concatenated(model_, {role}), form);
  }

  void add_split(const StoredTensor& whole, size_t axis) {
    layout.push_back(
        slice(whole, axis,
              part_of(whole.shape[axis], place_.tensor, "rows or columns of " + whole.name)));
  }

  void add(const Role& role) {
    const std::string suffix = weight_or_bias(role);
    const bool latent = model_.architecture().latent.has_value();
    switch (role.kind) {
      case Kind::kQueryDown:
        return add_latent_down("self_attention.linear_q_down_proj." + suffix, role);
      case Kind::kLatentDown:
        return add_latent_down("self_attention.linear_kv_down_proj." + suffix, role);
      case Kind::kQueryUp:
        return add_split(alone("self_attention.linear_q_up_proj.weight", role), 0);
      case Kind::kLatentUp:
        return add_split(alone("self_attention.linear_kv_up_proj.weight", role), 0);
      case Kind::kQueryDownNorm:
      case Kind::kLatentNorm: {
        const LatentNormNames names = latent_norm_names(role.kind);
        return layout.push_back(alone(either(names.engine, names.local), role));
      }
      case Kind::kAttentionNorm:
        if (latent) return layout.push_back(alone("input_layernorm.weight", role));
        return layout.push_back(alone(
            either("self_attention.linear_qkv.layer_norm_weight", "input_layernorm.weight"), role));
      case Kind::kQuery:
        if (latent) return add_split(alone("self_attention.linear_q_proj.weight", role), 0);
        // With fewer KV heads than ranks, the cuts go through the groups.
        return add_split(join_rows(model_, prefix_ + "self_attention.linear_qkv." + suffix,
                                   grouped_qkv(model_, role)),
                         0);
      case Kind::kOutput:
        return layout.push_back(
            row_parallel(alone("self_attention.linear_proj." + suffix, role), role, place_.tensor));
      case Kind::kQueryNorm:
        return layout.push_back(alone("self_attention.q_layernorm.weight", role));
      case Kind::kKeyNorm:
        return layout.push_back(alone("self_attention.k_layernorm.weight", role));
      case Kind::kSinks:
        return add_split(alone("self_attention.core_attention.softmax_offset", role), 0);
      case Kind::kMlpNorm:
        return layout.push_back(
            alone(model_.find(role.with(Kind::kRouter))
                      ? "pre_mlp_layernorm.weight"
                      : either("mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight"),
                  role));
      case Kind::kRouter:
        return layout.push_back(alone("mlp.router." + suffix, role));
      case Kind::kRouterCorrection:
        return layout.push_back(alone("mlp.router.expert_bias", role));
      case Kind::kSharedGate:
        return layout.push_back(join_rows(model_, prefix_ + "mlp.shared_experts.linear_fc1.weight",
                                          gated(role, Kind::kSharedUp, place_.tensor)));
      case Kind::kSharedDown:
        return layout.push_back(
            row_parallel(alone("mlp.shared_experts.linear_fc2.weight", role), role, place_.tensor));
      case Kind::kGate:
        return layout.push_back(join_rows(model_, prefix_ + "mlp.linear_fc1." + suffix,
                                          gated(role, Kind::kUp, place_.tensor)));
      case Kind::kDown:
        return layout.push_back(
            row_parallel(alone("mlp.linear_fc2." + suffix, role), role, place_.tensor));
      case Kind::kExpertGate:
      case Kind::kExpertDown:
        return add_experts(role);
      default:
        return;  // Placed with the query or the gate.
    }
  }

  void add_to_mtp(const Role& role) {
    prefix_ = fmt::format("mtp.layers.{}.", role.layer - model_.layers());
    const std::string name(mtp_name(role.kind));
    if (role.kind == Kind::kMtpEmbedding || role.kind == Kind::kMtpHead) return;
    if (role.kind == Kind::kMtpMerge) return add_split(alone(name, role), 0);
    if (!name.empty()) return layout.push_back(alone(name, role));
    // Newer cores renamed the module, and kept its key.
    constexpr std::string_view kRenamed = "mtp_model_layer.";
    prefix_ += has(std::string(kRenamed) + "pre_mlp_layernorm.weight") ? kRenamed : kMtpInnerLayer;
    add(role);
  }

  // Transformer Engine's spec gives each rank all the rows, and the local one a share.
  void add_latent_down(const std::string& name, const Role& role) {
    const StoredTensor whole = alone(name, role);
    const auto found = shapes_.find(whole.name);
    if (found == shapes_.end() || found->second == whole.shape) return layout.push_back(whole);
    add_split(whole, 0);
  }

  // The rank's share of the gate, then its share of the up.
  [[nodiscard]] Rows gated(const Role& gate, Kind up, const Share& share) const {
    Rows rows = concatenated(model_, {gate, gate.with(up)});
    rows[0].rows = rows[1].rows = part_of(rows[0].rows.size, share, "rows of " + gate.name());
    rows[1].position = rows[0].rows.size;
    return rows;
  }

  // The matrix is split by its inputs, and each rank has the whole bias.
  static StoredTensor row_parallel(const StoredTensor& whole, const Role& role,
                                   const Share& share) {
    if (role.bias) return whole;
    const auto axis = static_cast<size_t>(whole.pieces.front().along[kColumn].axis);
    return slice(whole, axis, part_of(whole.shape[axis], share, "columns of " + role.name()));
  }

  void add_experts(const Role& role) {
    const bool gate = role.kind == Kind::kExpertGate;
    const Range experts = part_of(model_.architecture().experts, place_.expert, "experts");
    const auto make = [&](const std::string& name, const TensorForm& form) {
      if (!gate) return row_parallel(alone(name, role, form), role, place_.expert_tensor);
      return join_rows(model_, prefix_ + name, gated(role, Kind::kExpertUp, place_.expert_tensor),
                       form);
    };
    const std::string linear = fmt::format("linear_fc{}.{}", gate ? 1 : 2, weight_or_bias(role));
    if (const std::string name = gate ? "mlp.experts.weight1" : "mlp.experts.weight2";
        !role.bias && has(name)) {
      // GroupedMLP declares a matrix, but uses its bytes as [expert, in, out].
      const StoredTensor& tensor =
          layout.emplace_back(slice(make(name, {.transposed = true}), 0, experts));
      const int64_t hidden = model_.architecture().hidden;
      const int64_t rest = volume(tensor.shape) / hidden;
      declared_shapes[tensor.name] = gate ? Dims{hidden, rest} : Dims{rest, hidden};
    } else if (has("mlp.experts." + linear)) {
      layout.push_back(slice(make("mlp.experts." + linear, {}), 0, experts));
    } else {
      const bool sequential = has("mlp.experts.local_experts.0.linear_fc1.weight") ||
                              has("mlp.experts.local_experts.0.linear_fc2.weight");
      for (int64_t local = 0; local < experts.size; ++local) {
        layout.push_back(make(sequential
                                  ? fmt::format("mlp.experts.local_experts.{}.{}", local, linear)
                                  : fmt::format("mlp.experts.{}{}", linear, local),
                              {.expert = experts.begin + local}));
      }
    }
  }

  void add_vocabulary(const std::string& name, const Role& role) {
    StoredTensor whole = alone(name, role);
    const auto found = shapes_.find(name);
    const int64_t ranks = std::max<int64_t>(place_.tensor.count, 1);
    const int64_t local = found == shapes_.end() || found->second.empty() ? 0 : found->second[0];
    pad_rows(whole, checked_mul(std::max(local, ceil_div(whole.shape[0], ranks)), ranks));
    add_split(whole, 0);
  }

  const Model& model_;
  const MegatronPlace& place_;
  const Shapes& shapes_;
  std::string prefix_;
};

}  // namespace

Layout default_megatron_shard_layout(const Model& model, const MegatronPlace& place) {
  return Builder(model, place, {}).layout;
}

int64_t embedding_rows(const MegatronPlace& place, const TensorHeaders& tensors) {
  int64_t rows = 0;
  for (const auto& [wrapped, header] : tensors) {
    const std::string name = unwrapped_name(wrapped);
    if (name != "embedding.word_embeddings.weight" && name != "output_layer.weight") continue;
    if (!header.shape.empty()) rows = std::max(rows, header.shape[0]);
  }
  return checked_mul(rows, place.tensor.count);
}

Shard megatron_shard(const Model& model, const MegatronPlace& place, const TensorHeaders& tensors) {
  Shapes shapes;
  std::map<std::string, const TensorHeaders::value_type*> unused;
  for (const auto& entry : tensors) {
    const std::string name = unwrapped_name(entry.first);
    if (megatron_set_aside_rule(name) == kExtraStateRule) continue;
    if (!unused.emplace(name, &entry).second) fail("two tensors are both {}", name);
    shapes[name] = entry.second.shape;
  }
  Builder built(model, place, shapes);
  Shard shard{std::move(built.layout), {}};
  std::vector<std::string> missing;
  for (StoredTensor& tensor : shard.layout) {
    const auto node = unused.extract(tensor.name);
    if (node.empty()) {
      missing.push_back(tensor.name);
      continue;
    }
    const auto& [name, header] = *node.mapped();
    const auto declared = built.declared_shapes.find(tensor.name);
    const Dims& expected =
        declared == built.declared_shapes.end() ? tensor.shape : declared->second;
    if (header.shape != expected) {
      fail("tensor {} has shape {}, but the config and the parallel sizes imply {}", name,
           to_string(header.shape), to_string(expected));
    }
    if (!is_weight_dtype(header.dtype)) {
      fail("tensor {} is {}; weights must be bf16, f16 or f32", name, name_of(header.dtype));
    }
    tensor.name = name;
    shard.dtypes.push_back(header.dtype);
  }
  std::vector<std::string> unknown;
  unknown.reserve(unused.size());
  for (const auto& [name, entry] : unused) unknown.push_back(entry->first);
  if (const std::string fault = name_faults(missing, unknown); !fault.empty()) {
    fail("{}. Check the config, the parallel sizes and the order of the ranks", fault);
  }
  return shard;
}

}  // namespace reloom

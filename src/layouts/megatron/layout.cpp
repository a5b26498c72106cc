#include "layouts/megatron/layout.h"

#include <map>

namespace reloom {
namespace {

constexpr std::string_view kEmbeddingKey = "embedding.word_embeddings.weight";
constexpr std::string_view kHeadKey = "output_layer.weight";
constexpr std::string_view kEngineNormKey = "pre_mlp_layernorm.weight";
constexpr std::string_view kLocalNormKey = "mlp.linear_fc1.layer_norm_weight";

bool has_two_norm_keys(const Architecture& architecture, bool moe) {
  return moe != architecture.latent.has_value();
}

class Builder {
 public:
  Builder(const Model& model, const MegatronOptions& options) : model_(model), options_(options) {}

  Layout build() && {
    for (const Parameter& parameter : model_.parameters()) add(parameter.role);
    if (options_.tied_head_stored) {
      add_vocabulary(kHeadKey, {Kind::kEmbedding}, options_.head_rows);
      layout_.back().replica = true;
    }
    return std::move(layout_);
  }

 private:
  void add(const Role& role) {
    const std::string suffix = weight_or_bias(role);
    const bool latent = model_.architecture().latent.has_value();
    if (const std::string_view name = mtp_name(role.kind); !name.empty()) {
      return add_alone(name, role);
    }
    switch (role.kind) {
      case Kind::kEmbedding:
        return add_vocabulary(kEmbeddingKey, role, options_.embedding_rows);
      case Kind::kHead:
        return add_vocabulary(kHeadKey, role, options_.head_rows);
      case Kind::kFinalNorm:
        return add_alone("decoder.final_layernorm.weight", role);
      case Kind::kAttentionNorm:
        return add_alone(
            latent ? "input_layernorm.weight" : "self_attention.linear_qkv.layer_norm_weight",
            role);
      case Kind::kQueryDown:
        return add_alone("self_attention.linear_q_down_proj." + suffix, role);
      case Kind::kQueryUp:
        return add_alone("self_attention.linear_q_up_proj.weight", role);
      case Kind::kLatentDown:
        return add_alone("self_attention.linear_kv_down_proj." + suffix, role);
      case Kind::kLatentUp:
        return add_alone("self_attention.linear_kv_up_proj.weight", role);
      case Kind::kQueryDownNorm:
      case Kind::kLatentNorm:
        return add_latent_norm(role);
      case Kind::kQuery:
        if (latent) return add_alone("self_attention.linear_q_proj.weight", role);
        return place(role, join_rows(model_, "self_attention.linear_qkv." + suffix,
                                     grouped_qkv(model_, role)));
      case Kind::kOutput:
        return add_alone("self_attention.linear_proj." + suffix, role);
      case Kind::kQueryNorm:
        return add_alone("self_attention.q_layernorm.weight", role);
      case Kind::kKeyNorm:
        return add_alone("self_attention.k_layernorm.weight", role);
      case Kind::kSinks:
        return add_alone("self_attention.core_attention.softmax_offset", role);
      case Kind::kMlpNorm:
        return add_mlp_norm(role);
      case Kind::kRouter:
        return add_alone("mlp.router." + suffix, role);
      case Kind::kRouterCorrection:
        return add_alone("mlp.router.expert_bias", role);
      case Kind::kSharedGate:
        return add_gated(role, role.with(Kind::kSharedUp));
      case Kind::kGate:
        return add_gated(role, role.with(Kind::kUp));
      case Kind::kExpertGate:
        return add_gated(role, role.with(Kind::kExpertUp));
      case Kind::kDown:
      case Kind::kSharedDown:
      case Kind::kExpertDown:
        return add_mlp("linear_fc2." + suffix, role, concatenated(model_, {role}));
      default:
        return;  // Placed with the query or the gate.
    }
  }

  void add_alone(std::string_view key, const Role& role, bool replica = false) {
    StoredTensor tensor = join_rows(model_, std::string(key), concatenated(model_, {role}));
    tensor.replica = replica;
    place(role, std::move(tensor));
  }

  void add_vocabulary(std::string_view key, const Role& role, int64_t rows) {
    add_alone(key, role);
    pad_rows(layout_.back(), rows);
  }

  void add_mlp_norm(const Role& role) {
    const bool moe = model_.find(role.with(Kind::kRouter)).has_value();
    if (!has_two_norm_keys(model_.architecture(), moe)) {
      return add_alone(moe ? kEngineNormKey : kLocalNormKey, role);
    }
    const bool engine = options_.engine_norm_key;
    if (engine) add_alone(kEngineNormKey, role);
    if (!engine || options_.local_norm_key) add_alone(kLocalNormKey, role, engine);
  }

  void add_latent_norm(const Role& role) {
    const LatentNormNames names = latent_norm_names(role.kind);
    const bool engine = options_.engine_latent_keys;
    if (engine) add_alone(names.engine, role);
    if (!engine || options_.local_latent_keys) add_alone(names.local, role, engine);
  }

  void add_gated(const Role& gate, const Role& up) {
    const std::string key = std::string("linear_fc1.") + weight_or_bias(gate);
    if (options_.layer_keys == LayerKeys::kSingleton) {
      add_mlp(key + "_w", gate, concatenated(model_, {gate}));
      add_mlp(key + "_v", up, concatenated(model_, {up}));
    } else {
      add_mlp(key, gate, concatenated(model_, {gate, up}));
    }
  }

  void add_mlp(const std::string& key, const Role& role, const Rows& rows) {
    if (!role.per_expert()) {
      const bool shared = model_.find(role.with(Kind::kRouter)).has_value();
      place(role, join_rows(model_, (shared ? "mlp.shared_experts." : "mlp.") + key, rows));
    } else if (options_.layer_keys != LayerKeys::kSingleton) {
      place(role, join_rows(model_, "mlp.experts.experts." + key, rows));
    } else {
      for (int64_t expert = 0; expert < model_.architecture().experts; ++expert) {
        place(role, join_rows(model_, fmt::format("mlp.experts.experts.{}.{}", expert, key), rows,
                              {.expert = expert}));
      }
    }
  }

  // `tensor` is named within its layer, if it has one.
  void place(const Role& role, StoredTensor tensor) {
    const bool stacked = options_.layer_keys == LayerKeys::kStacked;
    std::string prefix = options_.prefix;
    if (model_.is_mtp(role)) {  // These are never stacked.
      tensor.name.insert(0, fmt::format("{}mtp.layers.{}.{}", prefix, role.layer - model_.layers(),
                                        mtp_name(role.kind).empty() ? kMtpInnerLayer : ""));
      return layout_.push_back(std::move(tensor));
    }
    if (role.layer != kNoLayer) prefix += "decoder.layers.";
    if (role.layer != kNoLayer && !stacked) prefix += fmt::format("{}.", role.layer);
    tensor.name.insert(0, prefix);
    if (role.layer != kNoLayer && stacked) {
      stack(role.layer, tensor);
    } else {
      layout_.push_back(std::move(tensor));
    }
  }

  void stack(int layer, const StoredTensor& slice) {
    const auto prepend = [](int64_t first, const Dims& rest) {
      Dims dims = {first};
      for (const int64_t value : rest) dims.push_back(value);
      return dims;
    };
    const auto [entry, is_new] = stacks_.try_emplace(slice.name, layout_.size());
    if (is_new) {
      layout_.push_back({.name = slice.name,
                         .shape = prepend(model_.layers(), slice.shape),
                         .pieces = {},
                         .replica = slice.replica,
                         .stacked = true});
    }
    for (Piece piece : slice.pieces) {
      piece.origin = prepend(layer, piece.origin);
      for (Along& along : piece.along) along.axis += along.axis == Along::kNowhere ? 0 : 1;
      layout_[entry->second].pieces.push_back(piece);
    }
  }

  const Model& model_;
  const MegatronOptions& options_;
  Layout layout_;
  std::map<std::string, size_t> stacks_;
};

bool has_component(std::string_view key, std::string_view component) {
  return ("." + std::string(key.substr(0, key.find('/'))) + ".")
             .find("." + std::string(component) + ".") != std::string::npos;
}

}  // namespace

Rows grouped_qkv(const Model& model, const Role& query) {
  return grouped(model, {query, query.with(Kind::kKey), query.with(Kind::kValue)},
                 model.architecture().kv_heads);
}

LatentNormNames latent_norm_names(Kind norm) {
  const std::string_view vector = norm == Kind::kLatentNorm ? "kv" : "q";
  return {fmt::format("self_attention.linear_{}_up_proj.layer_norm_weight", vector),
          fmt::format("self_attention.{}_layernorm.weight", vector)};
}

std::string_view mtp_name(Kind kind) {
  switch (kind) {
    // clang-format off
    case Kind::kMtpEmbeddingNorm: return "enorm.weight";
    case Kind::kMtpHiddenNorm:    return "hnorm.weight";
    case Kind::kMtpMerge:         return "eh_proj.weight";
    case Kind::kMtpFinalNorm:     return "final_layernorm.weight";
    // Megatron, like the engines, uses the model's own and never asks for these two.
    case Kind::kMtpEmbedding:     return "embed_tokens.weight";
    case Kind::kMtpHead:          return "shared_head.head.weight";
    default:                      return {};
      // clang-format on
  }
}

bool is_mtp_key(std::string_view key) {
  return key.starts_with("mtp.layers.") || key.starts_with("module.mtp.layers.");
}

Layout megatron_layout(const Model& model, const MegatronOptions& options) {
  const Architecture& architecture = model.architecture();
  if (options.layer_keys == LayerKeys::kStacked && architecture.any_layer(&LayerRole::moe) &&
      !architecture.every_layer(&LayerRole::moe)) {
    fail(
        "stacked layer keys need layers that are all alike, and this model mixes dense and MoE "
        "layers; it needs per-layer keys");
  }
  return Builder(model, options).build();
}

MegatronOptions detect_megatron_options(
    const Model& model, const std::function<const Dims*(std::string_view)>& shape_of) {
  MegatronOptions options;
  // NeMo 2 saves the wrapper's keys.
  if (shape_of("module." + std::string(kEmbeddingKey)) != nullptr) options.prefix = "module.";
  const auto find = [&](std::string_view key) {
    return shape_of(options.prefix + std::string(key));
  };
  const auto rows_of = [&](std::string_view key) {
    const Dims* shape = find(key);
    return shape == nullptr || shape->empty() ? 0 : (*shape)[0];
  };
  options.embedding_rows = rows_of(kEmbeddingKey);
  options.head_rows = rows_of(kHeadKey);
  options.tied_head_stored = model.architecture().tied_embeddings && find(kHeadKey) != nullptr;

  const auto in_any_layer = [&](std::string_view key, bool two_keys_only = false) {
    for (int layer = 0; const LayerRole& role : model.architecture().layers) {
      const bool found = find(fmt::format("decoder.layers.{}.{}", layer++, key)) != nullptr;
      if (found && (!two_keys_only || has_two_norm_keys(model.architecture(), role.moe)))
        return true;
    }
    return false;
  };
  if (in_any_layer("mlp.linear_fc1.weight_w") ||
      in_any_layer("mlp.experts.experts.0.linear_fc1.weight_w")) {
    options.layer_keys = LayerKeys::kSingleton;
  } else if (in_any_layer("self_attention.linear_qkv.weight") ||
             in_any_layer("self_attention.linear_kv_up_proj.weight")) {
    options.layer_keys = LayerKeys::kPerLayer;
  }
  const auto has_norm = [&](std::string_view key, bool two_keys_only = true) {
    return find(fmt::format("decoder.layers.{}", key)) != nullptr ||
           in_any_layer(key, two_keys_only);
  };
  options.local_norm_key = has_norm(kLocalNormKey);
  options.engine_norm_key = has_norm(kEngineNormKey) || !options.local_norm_key;
  const LatentNormNames latent = latent_norm_names(Kind::kLatentNorm);
  options.local_latent_keys = has_norm(latent.local, false);
  options.engine_latent_keys = has_norm(latent.engine, false) || !options.local_latent_keys;
  return options;
}

std::string_view megatron_set_aside_rule(std::string_view key) {
  // By prefix: an optimizer's keys end in the model's own.
  std::string_view rest = key;
  while (rest.starts_with("chained_") && rest.find('.') != std::string_view::npos) {
    rest.remove_prefix(rest.find('.') + 1);
  }
  if (rest.starts_with("optimizer.") || rest.starts_with("optimizer/")) return kOptimizerRule;
  if (has_component(key, "_extra_state")) return kExtraStateRule;
  if (key.starts_with("rng_state") || key.starts_with("rerun_state_machine")) {
    return "trainer state";
  }
  return {};
}

std::string_view name_of(LayerKeys keys) {
  if (keys == LayerKeys::kSingleton) return "singleton";
  return keys == LayerKeys::kStacked ? "stacked" : "per-layer";
}

}  // namespace reloom

#include "layouts/hf.h"

namespace reloom {
namespace {

constexpr std::string_view kEmbeddingName = "model.embed_tokens.weight";
constexpr std::string_view kHeadName = "lm_head.weight";
constexpr std::string_view kOffsetName = "self_attn.attn_module.softmax_offset";

std::string experts_prefix(int layer, std::string_view module = "mlp") {
  return fmt::format("model.layers.{}.{}.experts.", layer, module);
}

// The router's and the experts' are within the MoE module.
std::string_view module_name(Kind kind, const Family& family) {
  switch (kind) {
    // clang-format off
    case Kind::kEmbedding:        return "model.embed_tokens";
    case Kind::kFinalNorm:        return "model.norm";
    case Kind::kHead:             return "lm_head";
    case Kind::kAttentionNorm:    return "input_layernorm";
    case Kind::kQuery:            return "self_attn.q_proj";
    case Kind::kKey:              return "self_attn.k_proj";
    case Kind::kValue:            return "self_attn.v_proj";
    case Kind::kOutput:           return "self_attn.o_proj";
    case Kind::kQueryNorm:        return "self_attn.q_norm";
    case Kind::kKeyNorm:          return "self_attn.k_norm";
    case Kind::kSinks:            return "self_attn.sinks";
    case Kind::kQueryDown:        return "self_attn.q_a_proj";
    case Kind::kQueryDownNorm:    return "self_attn.q_a_layernorm";
    case Kind::kQueryUp:          return "self_attn.q_b_proj";
    case Kind::kLatentDown:       return "self_attn.kv_a_proj_with_mqa";
    case Kind::kLatentNorm:       return "self_attn.kv_a_layernorm";
    case Kind::kLatentUp:         return "self_attn.kv_b_proj";
    case Kind::kMlpNorm:          return "post_attention_layernorm";
    case Kind::kGate:             return "mlp.gate_proj";
    case Kind::kUp:               return "mlp.up_proj";
    case Kind::kDown:             return "mlp.down_proj";
    case Kind::kRouter:           return family.router_name;
    case Kind::kRouterCorrection: return "mlp.gate.e_score_correction_bias";
    case Kind::kSharedGate:       return "mlp.shared_experts.gate_proj";
    case Kind::kSharedUp:         return "mlp.shared_experts.up_proj";
    case Kind::kSharedDown:       return "mlp.shared_experts.down_proj";
    case Kind::kMtpEmbedding:     return "embed_tokens";
    case Kind::kMtpEmbeddingNorm: return "enorm";
    case Kind::kMtpHiddenNorm:    return "hnorm";
    case Kind::kMtpMerge:         return "eh_proj";
    case Kind::kMtpFinalNorm:     return "shared_head.norm";
    case Kind::kMtpHead:          return "shared_head.head";
    case Kind::kExpertGate:       return family.per_expert_names.gate;
    case Kind::kExpertUp:         return family.per_expert_names.up;
    case Kind::kExpertDown:       return family.per_expert_names.down;
      // clang-format on
  }
  return {};
}

ExpertForm form_of(int layer, const Family& family, const HfOptions& options) {
  if (options.expert_forms.empty()) return family.expert_forms.front();
  return options.expert_forms[std::min<size_t>(layer, options.expert_forms.size() - 1)];
}

std::string router_module(int layer, const Family& family, const HfOptions& options) {
  if (options.automodel) return "mlp.gate";
  const bool apart = form_of(layer, family, options) == ExpertForm::kPerExpert;
  return fmt::format("{}.{}", apart ? family.per_expert_names.module : "mlp", family.router_name);
}

std::string plain_name(const Role& role, const Family& family, const HfOptions& options) {
  std::string name = role.layer == kNoLayer ? "" : fmt::format("model.layers.{}.", role.layer);
  if (role.kind == Kind::kSinks && options.softmax_offset) return name.append(kOffsetName);
  if (role.kind == Kind::kRouter) {
    name += router_module(role.layer, family, options);
  } else {
    name += module_name(role.kind, family);
  }
  const bool bare = role.kind == Kind::kSinks || role.kind == Kind::kRouterCorrection;
  return bare ? name : name + "." + weight_or_bias(role);
}

void add_each_expert(const Model& model, const Role& role, const Family& family, bool transposed,
                     Layout& layout) {
  const Rows rows = concatenated(model, {role});
  const std::string prefix = experts_prefix(role.layer, family.per_expert_names.module);
  for (int64_t expert = 0; expert < model.architecture().experts; ++expert) {
    layout.push_back(join_rows(model,
                               fmt::format("{}{}.{}.{}", prefix, expert,
                                           module_name(role.kind, family), weight_or_bias(role)),
                               rows, {expert, transposed}));
  }
}

// `role` is a gate, which brings its up along, or a down.
StoredTensor all_experts(const Model& model, const Role& role, ExpertForm form, bool transposed) {
  std::string name = experts_prefix(role.layer);
  Rows rows;
  if (role.kind == Kind::kExpertDown) {
    name += "down_proj";
    rows = concatenated(model, {role});
  } else {
    name += "gate_up_proj";
    const Role up = role.with(Kind::kExpertUp);
    rows =
        form == ExpertForm::kFused ? concatenated(model, {role, up}) : alternating(model, role, up);
  }
  if (role.bias) return join_rows(model, name + "_bias", rows);
  if (form != ExpertForm::kMxfp4) {
    return join_rows(model, name, rows, {.transposed = transposed});
  }
  StoredTensor tensor = join_rows(model, name + "_blocks", rows);
  tensor.scales_name = name + "_scales";
  return tensor;
}

// [expert, in, out], with gate and up in the family's own order.
StoredTensor automodel_experts(const Model& model, const Role& role, const Family& family) {
  const bool interleaved = family.allows(ExpertForm::kInterleaved);
  StoredTensor tensor =
      all_experts(model, role, interleaved ? ExpertForm::kInterleaved : ExpertForm::kFused, true);
  if (role.bias) return tensor;
  tensor.name = experts_prefix(role.layer) +
                (role.kind == Kind::kExpertDown ? "down_projs" : "gate_and_up_projs");
  return tensor;
}

// Tensors whose presence shows the form. Any one is enough, so that another that is missing gets
// reported under its own name.
std::vector<std::string> signs_of(ExpertForm form, const Family& family, int layer) {
  if (form == ExpertForm::kPerExpert) {
    const PerExpertNames& names = family.per_expert_names;
    const std::string first = experts_prefix(layer, names.module) + "0";
    return {fmt::format("{}.{}.weight", first, names.gate),
            fmt::format("{}.{}.weight", first, names.down)};
  }
  const std::string gate = experts_prefix(layer) + "gate_up_proj";
  const std::string down = experts_prefix(layer) + "down_proj";
  if (form != ExpertForm::kMxfp4) return {gate, down};
  return {gate + "_blocks", gate + "_scales", down + "_blocks", down + "_scales"};
}

// Packed experts are no tensors, but a router that is not where per-expert names put it still
// tells.
ExpertForm form_without_experts(const Family& family, int layer,
                                const std::function<bool(std::string_view)>& has) {
  const bool moved = family.per_expert_names.module != "mlp" &&
                     has(fmt::format("model.layers.{}.mlp.{}.weight", layer, family.router_name));
  return moved ? ExpertForm::kFused : family.expert_forms.front();
}

}  // namespace

Layout hf_layout(const Model& model, const HfOptions& options) {
  const Family& family = find_family(model.architecture().family);
  Layout layout;
  for (const Parameter& parameter : model.parameters()) {
    const Role& role = parameter.role;
    if (!options.mtp && model.is_mtp(role)) continue;
    if (!role.per_expert()) {
      if (role.kind == Kind::kEmbedding && !options.embedding_stored) continue;
      layout.push_back(
          join_rows(model, plain_name(role, family, options), concatenated(model, {role})));
      continue;
    }
    if (options.automodel) {
      if (role.kind != Kind::kExpertUp) layout.push_back(automodel_experts(model, role, family));
      continue;
    }
    const ExpertForm form = form_of(role.layer, family, options);
    bool transposed = form == ExpertForm::kInterleaved;
    if (role.kind == Kind::kExpertDown) transposed = options.down_transposed.value_or(transposed);
    if (form == ExpertForm::kPerExpert) {
      add_each_expert(model, role, family, transposed, layout);
    } else if (role.kind != Kind::kExpertUp) {
      layout.push_back(all_experts(model, role, form, transposed));
    }
  }
  if (options.tied_head_stored) {
    layout.push_back(
        join_rows(model, std::string(kHeadName), concatenated(model, {{Kind::kEmbedding}})));
    layout.back().replica = options.embedding_stored;
  }
  return layout;
}

HfOptions detect_hf_options(const Model& model, const std::function<bool(std::string_view)>& has) {
  HfOptions options;
  options.tied_head_stored = model.architecture().tied_embeddings && has(kHeadName);
  options.embedding_stored = !options.tied_head_stored || has(kEmbeddingName);
  const Family& family = find_family(model.architecture().family);
  const auto forms = family.expert_forms;
  for (int layer = 0; layer < model.all_layers() && !forms.empty(); ++layer) {
    const auto found = std::ranges::find_if(forms, [&](ExpertForm form) {
      return std::ranges::any_of(signs_of(form, family, layer), has);
    });
    options.automodel |= has(experts_prefix(layer) + "gate_and_up_projs");
    options.softmax_offset |= has(fmt::format("model.layers.{}.{}", layer, kOffsetName));
    options.expert_forms.push_back(found == forms.end() ? form_without_experts(family, layer, has)
                                                        : *found);
  }
  return options;
}

std::string_view hf_set_aside_rule(std::string_view name) {
  if (name.ends_with("._extra_state")) return "extra state";
  // Older Llama files hold these. transformers recomputes them from the config.
  return name.ends_with(".rotary_emb.inv_freq") ? "rotary frequencies" : "";
}

}  // namespace reloom

#include "layouts/hf.h"

namespace reloom {
namespace {

constexpr std::string_view kEmbeddingName = "model.embed_tokens.weight";
constexpr std::string_view kHeadName = "lm_head.weight";
constexpr std::string_view kOffsetName = "self_attn.attn_module.softmax_offset";

std::string experts_prefix(int layer) { return fmt::format("model.layers.{}.mlp.experts.", layer); }

std::string_view module_name(Kind kind, const Family& family) {
  switch (kind) {
    // clang-format off
    case Kind::kEmbedding:     return "model.embed_tokens";
    case Kind::kFinalNorm:     return "model.norm";
    case Kind::kHead:          return "lm_head";
    case Kind::kAttentionNorm: return "input_layernorm";
    case Kind::kQuery:         return "self_attn.q_proj";
    case Kind::kKey:           return "self_attn.k_proj";
    case Kind::kValue:         return "self_attn.v_proj";
    case Kind::kOutput:        return "self_attn.o_proj";
    case Kind::kQueryNorm:     return "self_attn.q_norm";
    case Kind::kKeyNorm:       return "self_attn.k_norm";
    case Kind::kSinks:         return "self_attn.sinks";
    case Kind::kMlpNorm:       return "post_attention_layernorm";
    case Kind::kGate:          return "mlp.gate_proj";
    case Kind::kUp:            return "mlp.up_proj";
    case Kind::kDown:          return "mlp.down_proj";
    case Kind::kRouter:        return family.router_name;
    case Kind::kExpertGate:    return "gate_proj";
    case Kind::kExpertUp:      return "up_proj";
    case Kind::kExpertDown:    return "down_proj";
      // clang-format on
  }
  return {};
}

std::string plain_name(const Role& role, const Family& family, const HfOptions& options) {
  std::string name = role.layer == kNoLayer ? "" : fmt::format("model.layers.{}.", role.layer);
  if (role.kind == Kind::kSinks && options.softmax_offset) return name.append(kOffsetName);
  name +=
      role.kind == Kind::kRouter && options.automodel ? "mlp.gate" : module_name(role.kind, family);
  return role.kind == Kind::kSinks ? name : name + "." + weight_or_bias(role);
}

void add_each_expert(const Model& model, const Role& role, const Family& family, bool transposed,
                     Layout& layout) {
  const Rows rows = concatenated(model, {role});
  const std::string prefix = experts_prefix(role.layer);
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
std::vector<std::string_view> signs_of(ExpertForm form) {
  if (form == ExpertForm::kPerExpert) return {"0.gate_proj.weight", "0.down_proj.weight"};
  if (form != ExpertForm::kMxfp4) return {"gate_up_proj", "down_proj"};
  return {"gate_up_proj_blocks", "gate_up_proj_scales", "down_proj_blocks", "down_proj_scales"};
}

}  // namespace

Layout hf_layout(const Model& model, const HfOptions& options) {
  const Family& family = find_family(model.architecture().family);
  Layout layout;
  for (const Parameter& parameter : model.parameters()) {
    const Role& role = parameter.role;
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
    const ExpertForm form = options.expert_forms.empty()
                                ? family.expert_forms.front()
                                : options.expert_forms[static_cast<size_t>(role.layer)];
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
  const auto forms = find_family(model.architecture().family).expert_forms;
  for (int layer = 0; layer < model.layers() && !forms.empty(); ++layer) {
    const auto found = std::ranges::find_if(forms, [&](ExpertForm form) {
      return std::ranges::any_of(signs_of(form), [&](std::string_view sign) {
        return has(experts_prefix(layer).append(sign));
      });
    });
    options.automodel |= has(experts_prefix(layer) + "gate_and_up_projs");
    options.softmax_offset |= has(fmt::format("model.layers.{}.{}", layer, kOffsetName));
    options.expert_forms.push_back(found == forms.end() ? forms.front() : *found);
  }
  return options;
}

std::string_view hf_set_aside_rule(std::string_view name) {
  if (name.ends_with("._extra_state")) return "extra state";
  // Older Llama files hold these. transformers recomputes them from the config.
  return name.ends_with(".rotary_emb.inv_freq") ? "rotary frequencies" : "";
}

}  // namespace reloom

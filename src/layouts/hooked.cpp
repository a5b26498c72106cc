#include "layouts/hooked.h"

namespace reloom {
namespace {

StoredTensor zeros(std::string name, int64_t size) {
  Piece padding{.region = {}, .origin = {0}, .along = {}};
  padding.region[kRow].size = size;
  padding.along[kRow].axis = 0;
  return {.name = std::move(name), .shape = {size}, .pieces = {padding}};
}

// Cuts a tensor of one piece along `cut`, and stacks the parts on a new first axis.
StoredTensor by_head(StoredTensor tensor, Axis cut, int64_t head_dim) {
  Piece piece = tensor.pieces.front();
  const int64_t heads = piece.region[cut].size / head_dim;
  tensor.shape[static_cast<size_t>(piece.along[cut].axis)] = head_dim;
  Dims shape{heads};
  for (const int64_t size : tensor.shape) shape.push_back(size);
  for (Along& along : piece.along) {
    if (along.axis != Along::kNowhere) ++along.axis;
  }
  piece.origin = Dims::zeros(shape.size());
  tensor.shape = shape;
  tensor.pieces.clear();
  for (int64_t head = 0; head < heads; ++head) {
    piece.origin[0] = head;
    piece.region[cut] = {head * head_dim, head_dim};
    tensor.pieces.push_back(piece);
  }
  return tensor;
}

class Builder {
 public:
  Builder(const Model& model, bool grouped)
      : model_(model), head_dim_(model.architecture().head_dim), mark_(grouped ? "_" : "") {}

  Layout build() {
    for (const Parameter& parameter : model_.parameters()) {
      if (!parameter.role.bias) add(parameter.role);
    }
    if (model_.architecture().tied_embeddings) {
      add_head({Kind::kEmbedding});
      layout_.back().replica = true;
    }
    layout_.push_back(zeros("unembed.b_U", model_.architecture().vocab));
    return std::move(layout_);
  }

 private:
  // A weight, and the bias that HookedTransformer gives it.
  void add(const Role& role) {
    block_ = role.layer == kNoLayer ? "" : fmt::format("blocks.{}.", role.layer);
    switch (role.kind) {
      // clang-format off
      case Kind::kEmbedding:     return add_plain(role, "embed.W_E");
      case Kind::kFinalNorm:     return add_plain(role, "ln_final.w");
      case Kind::kHead:          return add_head(role);
      case Kind::kAttentionNorm: return add_plain(role, "ln1.w");
      case Kind::kQuery:         return add_projection(role, "", 'Q');
      case Kind::kKey:           return add_projection(role, mark_, 'K');
      case Kind::kValue:         return add_projection(role, mark_, 'V');
      case Kind::kOutput:        return add_output(role);
      case Kind::kQueryNorm:     return add_plain(role, "attn.q_norm.w");
      case Kind::kKeyNorm:       return add_plain(role, "attn.k_norm.w");
      case Kind::kSinks:         return add_plain(role, "attn.sinks");
      case Kind::kMlpNorm:       return add_plain(role, "ln2.w");
      case Kind::kGate:          return layout_.push_back(transposed(role, "mlp.W_gate"));
      case Kind::kUp:            return add_dense(role, "in");
      case Kind::kDown:          return add_dense(role, "out");
      case Kind::kRouter:        return add_linear(role, "mlp.W_gate", std::nullopt);
      case Kind::kExpertGate:    return add_experts(role);
      default:                   return;  // Placed with the gate, or refused by hooked_config.
        // clang-format on
    }
  }

  [[nodiscard]] StoredTensor whole(const Role& role, const std::string& name,
                                   const TensorForm& form = {}) const {
    return join_rows(model_, block_ + name, concatenated(model_, {role}), form);
  }

  [[nodiscard]] StoredTensor transposed(const Role& role, const std::string& name) const {
    return whole(role, name, {.transposed = true});
  }

  [[nodiscard]] int64_t outputs(const Role& role) const {
    return model_[model_.index(role)].size[kRow];
  }

  [[nodiscard]] StoredTensor bias_or_zeros(const Role& weight, const std::string& name,
                                           std::optional<int64_t> expert = {}) const {
    const Role bias{weight.kind, weight.layer, true};
    if (model_.find(bias)) return whole(bias, name, {expert});
    return zeros(block_ + name, outputs(weight));
  }

  void add_plain(const Role& role, const std::string& name) {
    layout_.push_back(whole(role, name));
  }

  void add_head(const Role& role) { layout_.push_back(transposed(role, "unembed.W_U")); }

  void add_projection(const Role& role, std::string_view mark, char letter) {
    const auto name = [&](char kind) { return fmt::format("attn.{}{}_{}", mark, kind, letter); };
    layout_.push_back(by_head(transposed(role, name('W')), kRow, head_dim_));
    layout_.push_back(by_head(bias_or_zeros(role, name('b')), kRow, head_dim_));
  }

  void add_output(const Role& role) {
    layout_.push_back(by_head(transposed(role, "attn.W_O"), kColumn, head_dim_));
    layout_.push_back(bias_or_zeros(role, "attn.b_O"));
  }

  // b_in is added after the gating, so no bias of a model's may go there.
  void add_dense(const Role& role, const std::string& side) {
    layout_.push_back(transposed(role, "mlp.W_" + side));
    layout_.push_back(zeros(block_ + "mlp.b_" + side, outputs(role)));
  }

  void add_linear(const Role& role, const std::string& name, std::optional<int64_t> expert) {
    layout_.push_back(whole(role, name + ".weight", {expert}));
    layout_.push_back(bias_or_zeros(role, name + ".bias", expert));
  }

  // Expert by expert, so that an interleaved source is still cached when its up is read.
  void add_experts(const Role& gate) {
    for (int64_t expert = 0; expert < model_.architecture().experts; ++expert) {
      const std::string prefix = fmt::format("mlp.experts.{}.", expert);
      add_linear(gate, prefix + "W_gate", expert);
      add_linear(gate.with(Kind::kExpertUp), prefix + "W_in", expert);
      add_linear(gate.with(Kind::kExpertDown), prefix + "W_out", expert);
    }
  }

  const Model& model_;
  int64_t head_dim_;
  std::string_view mark_;  // Before the names of keys and values.
  std::string block_;
  Layout layout_;
};

}  // namespace

Layout hooked_layout(const Model& model, bool grouped) { return Builder(model, grouped).build(); }

std::string_view hooked_set_aside_rule(std::string_view name) {
  // HookedTransformer computes these from its config, but lists them in its state dict.
  if (name.ends_with(".attn.mask") || name.ends_with(".attn.IGNORE")) return "attention masks";
  const bool rotary = name.ends_with(".attn.rotary_sin") || name.ends_with(".attn.rotary_cos");
  return rotary ? "rotary tables" : "";
}

}  // namespace reloom

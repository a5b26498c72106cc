#include "layouts/torchtitan.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <utility>

#include "base/error.h"
#include "layouts/mtp.h"
#include "layouts/towers.h"
#include "models/modules/attention.h"
#include "models/modules/latent_attention.h"
#include "models/modules/mtp.h"

namespace reloom {
namespace {

struct TitanType {
  std::string_view model_type;
  // torchtitan rotates neighbouring rows of q and k, where transformers rotates a head's halves.
  bool pairs_neighbours = false;
};

constexpr auto kTitanTypes = std::to_array<TitanType>({
    {"llama", true},
    {"qwen3"},
    {"qwen3_moe"},
    {"qwen3_5"},
    {"qwen3_5_moe"},
    {"qwen3_5_text"},
    {"qwen3_5_moe_text"},
    {"gpt_oss"},
    {"deepseek_v3"},
    {"deepseek_v4"},
    {"kimi_k2"},
    {"kimi_k25"},
});

constexpr std::array<Stem, kTowers> kTitanStems = {
    {{.layers = "layers."},
     {.layers = "mtp_layers."},
     {.layers = "layers.", .root = "vision_encoder."}}};

// Release 0.4.0 has these, with an axis that counts the parts, before the rows.
constexpr auto kStackedPlaces = std::to_array<Place>({
    {"feed_forward.w13.*", "mlp.gate mlp.up"},
    {"feed_forward.shared_experts.w13.*", "shared.gate shared.up"},
    {"feed_forward.routed_experts.w13.*", "experts.gate experts.up"},
});

// Release 0.4.0's attention, and the experts of GPT-OSS before it.
constexpr auto kJoinedPlaces = std::to_array<Place>({
    {.names = "attention.qkv_linear.wqkv.*",
     .parts = "attention.q attention.k attention.v",
     .groups = &kKvHeads},
    {.names = "moe.routed_experts.inner_experts.mlp1_weight_EGD moe.experts.mlp1_weight",
     .parts = "experts.gate experts.up",
     .alternating = true},
    {.names = "moe.routed_experts.inner_experts.mlp1_bias_EG moe.experts.mlp1_bias",
     .parts = "experts.gate.bias experts.up.bias",
     .alternating = true},
});

// The newest spelling is first.
constexpr auto kTitanPlaces = std::to_array<Place>({
    {"tok_embeddings.*", "embedding"},
    {"norm.*", "final_norm"},
    {"lm_head.* output.*", "head"},

    {"attention_norm.*", "attention.norm"},
    {.names = "attention.wq.* attention.qkv_linear.wq.* attn.wq.*",
     .parts = "attention.q attention.gate",
     .groups = &kHeads},
    {"attention.wk.* attention.qkv_linear.wk.* attn.wk.*", "attention.k"},
    {"attention.wv.* attention.qkv_linear.wv.* attn.wv.*", "attention.v"},
    {"attention.wo.* attn.wo.* attention.wo_b.*", "attention.out"},
    {"attention.q_norm.* attn.q_norm.*", "attention.q_norm"},
    {"attention.k_norm.* attn.k_norm.*", "attention.k_norm"},
    {"attention.sinks attention.attn_sink.weight", "attention.sinks"},

    {"attention.wq_a.*", "attention.q_down"},
    {"attention.q_norm.*", "attention.q_down_norm"},
    {"attention.wq_b.*", "attention.q_up"},
    {"attention.wkv_a.*", "attention.kv_down"},
    {"attention.kv_norm.*", "attention.kv_down_norm"},
    {"attention.inner_attention.wkv_b.* attention.wkv_b.*", "attention.kv_up"},

    {"attention.wkv.*", "attention.kv"},
    {"attention.kv_norm.*", "attention.kv_norm"},
    {"attention.wo_a.*", "attention.out_down"},
    {"attention.compressor.wkv.* attention.compressor_128.wkv.*", "compressor.kv"},
    {"attention.compressor.wgate.* attention.compressor_128.wgate.*", "compressor.gate"},
    {"attention.compressor.ape attention.compressor_128.ape", "compressor.positions"},
    {"attention.compressor.norm.* attention.compressor_128.norm.*", "compressor.norm"},
    {"attention.indexer.wq_b.*", "indexer.q"},
    {"attention.indexer.weights_proj.*", "indexer.weights"},
    {"attention.indexer.compressor.wkv.*", "indexer.kv"},
    {"attention.indexer.compressor.wgate.*", "indexer.gate"},
    {"attention.indexer.compressor.ape", "indexer.positions"},
    {"attention.indexer.compressor.norm.*", "indexer.norm"},

    {"attention.in_proj_q.* attn.in_proj_q.*", "delta.q"},
    {"attention.in_proj_k.* attn.in_proj_k.*", "delta.k"},
    {"attention.in_proj_v.* attn.in_proj_v.*", "delta.v"},
    {"attention.in_proj_z.* attn.in_proj_z.*", "delta.z"},
    {"attention.in_proj_a.* attn.in_proj_a.*", "delta.alpha"},
    {"attention.in_proj_b.* attn.in_proj_b.*", "delta.beta"},
    {"attention.conv_q.* attn.conv_q.*", "delta.conv_q"},
    {"attention.conv_k.* attn.conv_k.*", "delta.conv_k"},
    {"attention.conv_v.* attn.conv_v.*", "delta.conv_v"},
    {"attention.A_log attn.A_log", "delta.a_log"},
    {"attention.dt_bias attn.dt_bias", "delta.dt_bias"},
    {"attention.norm.* attn.norm.*", "delta.out_norm"},
    {"attention.out_proj.* attn.out_proj.*", "delta.out"},

    {"ffn_norm.*", "mlp.norm"},
    {"feed_forward.w1.*", "mlp.gate"},
    {"feed_forward.w3.*", "mlp.up"},
    {"feed_forward.w2.*", "mlp.down"},
    {"feed_forward.router.gate.* moe.router.gate.*", "router"},
    {"feed_forward.expert_bias_E moe.expert_bias_E moe.expert_bias", "router.correction"},
    {"feed_forward.router.tid2eid", "router.table"},
    {"moe.routed_experts.inner_experts.w1_EFD moe.experts.w1", "experts.gate"},
    {"moe.routed_experts.inner_experts.w3_EFD moe.experts.w3", "experts.up"},
    {"feed_forward.routed_experts.w2.weight moe.routed_experts.inner_experts.w2_EDF moe.experts.w2 "
     "moe.routed_experts.inner_experts.mlp2_weight_EDF moe.experts.mlp2_weight",
     "experts.down"},
    {"feed_forward.routed_experts.w2.bias moe.routed_experts.inner_experts.mlp2_bias_ED "
     "moe.experts.mlp2_bias",
     "experts.down.bias"},
    {"moe.shared_experts.w1.*", "shared.gate"},
    {"moe.shared_experts.w3.*", "shared.up"},
    {"feed_forward.shared_experts.w2.* moe.shared_experts.w2.*", "shared.down"},
    {"feed_forward.shared_experts.gate.* moe.shared_experts.gate.*", "shared.weigher"},

    {"hc_attn_pre.hc_fn", "attention.mix"},
    {"hc_attn_pre.hc_base", "attention.mix.base"},
    {"hc_attn_pre.hc_scale",
     "attention.mix.read_scale attention.mix.write_scale attention.mix.pair_scale"},
    {"hc_ffn_pre.hc_fn", "mlp.mix"},
    {"hc_ffn_pre.hc_base", "mlp.mix.base"},
    {"hc_ffn_pre.hc_scale", "mlp.mix.read_scale mlp.mix.write_scale mlp.mix.pair_scale"},
    {"hc_head.hc_fn", "last_mix"},
    {"hc_head.hc_base", "last_mix.base"},
    {"hc_head.hc_scale", "last_mix.read_scale"},

    {"enorm.*", "mtp.embedding_norm"},
    {"hnorm.*", "mtp.hidden_norm"},
    {"eh_proj.*", "mtp.merge"},
    {"e_proj.*", "mtp.from_embedding"},
    {"h_proj.*", "mtp.from_hidden"},
    {"hc_head.hc_fn", "mtp.last_mix"},
    {"hc_head.hc_base", "mtp.last_mix.base"},
    {"hc_head.hc_scale", "mtp.last_mix.read_scale"},
    {"mtp_norm.*", "mtp.final_norm"},

    // Qwen's tower, then Kimi's.
    {"patch_embed.*", "vision.patch"},
    {"pos_embed", "vision.positions"},
    {"norm1.*", "attn.norm"},
    {"attn.wq.*", "attn.q"},
    {"attn.wk.*", "attn.k"},
    {"attn.wv.*", "attn.v"},
    {"attn.proj.*", "attn.out"},
    {"norm2.*", "ffn.norm"},
    {"mlp.linear_fc1.*", "ffn.up"},
    {"mlp.linear_fc2.*", "ffn.down"},
    {"merger.norm.*", "vision.merger.norm"},
    {"merger.linear_fc1.*", "vision.merger.up"},
    {"merger.linear_fc2.*", "vision.merger.down"},

    {"patch_embed.*", "vision.patches"},
    {"norm1.*", "moon.attention.norm"},
    {"attn.wq.*", "moon.q"},
    {"attn.wk.*", "moon.k"},
    {"attn.wv.*", "moon.v"},
    {"attn.proj.*", "moon.out"},
    {"norm2.*", "moon.mlp.norm"},
    {"mlp.linear_fc1.*", "moon.up"},
    {"mlp.linear_fc2.*", "moon.down"},
    {"final_norm.*", "vision.final_norm"},
    {"projector.pre_norm.*", "vision.projector.norm"},
    {"projector.linear_1.*", "vision.projector.in"},
    {"projector.linear_2.*", "vision.projector.out"},
});

const TitanType* find_titan_type(std::string_view model_type) {
  const auto* const found = std::ranges::find(kTitanTypes, model_type, &TitanType::model_type);
  return found == kTitanTypes.end() ? nullptr : found;
}

// In each head of q and k, the two halves take turns.
Rows with_neighbours_paired(const Model& model, const Rows& rows) {
  const int64_t head = model.settings()[kHeadDim];
  Rows paired;
  for (const RowRun& run : rows) {
    std::string_view name = model[run.parameter].local_name();
    if (model[run.parameter].bias) name = name.substr(0, name.rfind('.'));
    if (name != "attention.q" && name != "attention.k") {
      paired.push_back(run);
      continue;
    }
    for (int64_t half = 0; half < 2 * run.rows.size / head; ++half) {
      paired.push_back({run.parameter,
                        {run.rows.begin + half * (head / 2), head / 2},
                        run.position + half / 2 * head + half % 2,
                        2});
    }
  }
  return paired;
}

// Its parts, which are equally long and follow one another, get an axis of their own. Ranks then
// cut each part alike, so that a chunk would be no box of the joined rows.
void stack_parts(StoredTensor& tensor) {
  const auto axis = static_cast<size_t>(tensor.pieces.front().along[kRow].axis);
  const int64_t rows = tensor.pieces.front().region[kRow].size;
  const auto split = [&](const Dims& dims, int64_t outer, int64_t inner) {
    Dims longer;
    for (size_t index = 0; index < dims.size(); ++index) {
      if (index == axis) longer.push_back(outer);
      longer.push_back(index == axis ? inner : dims[index]);
    }
    return longer;
  };
  tensor.shape = split(tensor.shape, std::ssize(tensor.pieces), rows);
  for (Piece& piece : tensor.pieces) {
    piece.origin = split(piece.origin, piece.origin[axis] / rows, 0);
    for (Along& along : piece.along) along.axis += along.axis >= static_cast<int>(axis) ? 1 : 0;
  }
}

class TitanBuilder {
 public:
  TitanBuilder(const Model& model, const HasTensor& has)
      : model_(model), has_(has), type_(find_titan_type(model.model_type())) {
    if (type_ == nullptr) fail("torchtitan has no model of the type {}", model.model_type());
  }

  Layout build() && {
    for (size_t index = 0; index < model_.parameters().size(); ++index) add_parameter(index);
    if (model_.is_tied()) {
      const Placed head = tied_head(model_, {kTitanPlaces});
      if (has_(name_of(head))) add(head).replica = true;
    }
    return std::move(layout_);
  }

 private:
  [[nodiscard]] std::string name_of(const Placed& placed) const {
    const Parameter& first = model_[placed.parts.front()];
    const Stem& stem = kTitanStems[static_cast<size_t>(first.tower)];
    const auto prefixes = prefixes_of(first, stem, layer_number(model_, first, stem));
    return choose_spelling(spellings(prefixes, placed.names()), has_);
  }

  // The row of the table that has the parameter, if its tensor is there.
  [[nodiscard]] std::optional<Placed> stored_in(std::span<const Place> table, size_t index) const {
    std::optional<Placed> placed = placed_with(model_, index, {table});
    if (placed && !has_(name_of(*placed))) placed.reset();
    return placed;
  }

  void add_parameter(size_t index) {
    std::optional<Placed> placed = stored_in(kStackedPlaces, index);
    const bool stacked = placed.has_value();
    if (!placed) placed = stored_in(kJoinedPlaces, index);
    if (!placed) placed = placed_with(model_, index, {kTitanPlaces, kStackedPlaces});
    if (!placed) fail("torchtitan's {} has no place for {}", type_->model_type, model_[index].name);
    if (placed->parts.front() != index) return;
    StoredTensor& tensor = add(*placed);
    if (stacked) stack_parts(tensor);
  }

  StoredTensor& add(const Placed& placed) {
    Rows rows = rows_of(model_, placed);
    if (type_->pairs_neighbours) rows = with_neighbours_paired(model_, rows);
    StoredTensor& tensor = layout_.emplace_back(resolve(model_, placed, name_of(placed), rows));
    // Each is the weight of a linear layer: a convolution over patches, and a vector.
    if (tensor.name.ends_with("patch_embed.weight")) tensor.declared.reset();
    if (tensor.name.ends_with("attn_sink.weight")) tensor.declared = Dims{tensor.shape[0], 1};
    return tensor;
  }

  const Model& model_;
  const HasTensor& has_;
  const TitanType* type_;
  Layout layout_;
};

}  // namespace

bool has_torchtitan_names(const HasTensor& has) {
  return has("tok_embeddings.weight") && has("layers.0.attention_norm.weight") &&
         (has("lm_head.weight") || has("output.weight"));
}

bool is_torchtitan_type(std::string_view model_type) {
  return find_titan_type(model_type) != nullptr;
}

std::vector<std::string_view> torchtitan_types() {
  std::vector<std::string_view> types(kTitanTypes.size());
  std::ranges::transform(kTitanTypes, types.begin(), &TitanType::model_type);
  return types;
}

Settings with_torchtitan_parts(Settings settings, const HasTensor& has) {
  if (settings[kLatent] && !settings[kInterleavedRotary]) {
    fail("'{}' is false, but torchtitan rotates neighbouring rows; give a config that has it true",
         kInterleavedRotary.name);
  }
  if (!has("vision_encoder.patch_embed.weight") && !has("vision_encoder.pos_embed")) {
    settings = with_held_towers(std::move(settings), [](std::string_view) { return false; });
  }
  if (can_have_mtp(settings)) {
    int64_t count = 0;
    while (has(fmt::format("mtp_layers.{}.enorm.weight", count))) ++count;
    settings.set(kMtpLayers, count);
    settings.set(kMtpVocabulary, false);
  }
  return settings;
}

Layout torchtitan_layout(const Model& model, const HasTensor& has) {
  return TitanBuilder(model, has).build();
}

}  // namespace reloom

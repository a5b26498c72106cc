#include "models/model.h"

#include <string_view>

namespace reloom {
namespace {

// In the order of Kind.
// clang-format off
constexpr auto kKindNames = std::to_array<std::string_view>({
    "embedding", "final_norm", "head",
    "attention.norm", "attention.q", "attention.k", "attention.v", "attention.out",
    "attention.q_norm", "attention.k_norm", "attention.sinks",
    "attention.q_down", "attention.q_down_norm", "attention.q_up",
    "attention.kv_down", "attention.kv_down_norm", "attention.kv_up",
    "mlp.norm", "mlp.gate", "mlp.up", "mlp.down",
    "router", "router.correction", "shared.gate", "shared.up", "shared.down",
    "mtp.embedding", "mtp.embedding_norm", "mtp.hidden_norm", "mtp.merge", "mtp.final_norm",
    "mtp.head",
    "experts.gate", "experts.up", "experts.down",
});
// clang-format on
static_assert(kKindNames.size() == static_cast<size_t>(Kind::kExpertDown) + 1);

// Keeps sums of sizes in bytes far from overflowing.
constexpr int64_t kMostValues = int64_t{1} << 42;

size_t slot_of(const Role& role) {
  const size_t first = static_cast<size_t>(role.layer - kNoLayer) * kKindNames.size();
  return (first + static_cast<size_t>(role.kind)) * 2 + (role.bias ? 1 : 0);
}

}  // namespace

bool Role::is_norm() const {
  return kind == Kind::kFinalNorm || kind == Kind::kAttentionNorm || kind == Kind::kQueryNorm ||
         kind == Kind::kKeyNorm || kind == Kind::kMlpNorm || kind == Kind::kQueryDownNorm ||
         kind == Kind::kLatentNorm || kind == Kind::kMtpEmbeddingNorm ||
         kind == Kind::kMtpHiddenNorm || kind == Kind::kMtpFinalNorm;
}

bool Role::is_projection() const {
  return is_matrix() && layer != kNoLayer && kind != Kind::kRouter && kind != Kind::kMtpEmbedding &&
         kind != Kind::kMtpMerge && kind != Kind::kMtpHead;
}

std::string Role::kind_name() const {
  return fmt::format("{}{}", kKindNames[static_cast<size_t>(kind)], bias ? ".bias" : "");
}

std::string Role::name() const {
  return layer == kNoLayer ? kind_name() : fmt::format("layers.{}.{}", layer, kind_name());
}

Dims Parameter::shape() const {
  Dims dims;
  if (role.per_expert()) dims.push_back(size[kExpert]);
  dims.push_back(size[kRow]);
  if (role.is_matrix()) dims.push_back(size[kColumn]);
  return dims;
}

Model::Model(Architecture architecture) : architecture_(std::move(architecture)) {
  index_by_slot_.resize(slot_of({.layer = all_layers()}));
  add({Kind::kEmbedding}, architecture_.vocab, architecture_.hidden);
  for (int layer = 0; const LayerRole& role : architecture_.layers) add_layer(layer++, role.moe);
  add({Kind::kFinalNorm}, architecture_.hidden);
  if (!architecture_.tied_embeddings) add({Kind::kHead}, architecture_.vocab, architecture_.hidden);
  for (int layer = layers(); layer < all_layers(); ++layer) add_mtp_layer(layer);
}

std::optional<size_t> Model::find(const Role& role) const {
  return role.layer < all_layers() ? index_by_slot_[slot_of(role)] : std::nullopt;
}

size_t Model::index(const Role& role) const {
  const std::optional<size_t> found = find(role);
  if (!found) fail("the model has no parameter {}", role.name());
  return *found;
}

void Model::add(const Role& role, int64_t rows, int64_t columns) {
  const int64_t experts = role.per_expert() ? architecture_.experts : 1;
  if (volume({experts, rows, columns}) > kMostValues) {
    fail("the config gives {} more than {} values", role.name(), kMostValues);
  }
  index_by_slot_[slot_of(role)] = parameters_.size();
  parameters_.push_back({role, {experts, rows, columns}});
}

void Model::add_linear(const Role& role, int64_t outputs, int64_t inputs, bool bias) {
  add(role, outputs, inputs);
  if (bias) add({role.kind, role.layer, true}, outputs);
}

void Model::add_attention(int layer) {
  const Architecture& a = architecture_;
  add_linear({Kind::kQuery, layer}, a.heads * a.head_dim, a.hidden, a.qkv_bias);
  add_linear({Kind::kKey, layer}, a.kv_heads * a.head_dim, a.hidden, a.qkv_bias);
  add_linear({Kind::kValue, layer}, a.kv_heads * a.head_dim, a.hidden, a.qkv_bias);
  if (a.qk_norm) {
    add({Kind::kQueryNorm, layer}, a.head_dim);
    add({Kind::kKeyNorm, layer}, a.head_dim);
  }
  if (a.sinks) add({Kind::kSinks, layer}, a.heads);
}

void Model::add_latent_attention(int layer, const LatentAttention& latent) {
  const Architecture& a = architecture_;
  if (latent.query_rank == 0) {
    add({Kind::kQuery, layer}, a.heads * a.head_dim, a.hidden);
  } else {
    add_linear({Kind::kQueryDown, layer}, latent.query_rank, a.hidden, a.qkv_bias);
    add({Kind::kQueryDownNorm, layer}, latent.query_rank);
    add({Kind::kQueryUp, layer}, a.heads * a.head_dim, latent.query_rank);
  }
  add_linear({Kind::kLatentDown, layer}, latent.rank + a.rotary_dim(), a.hidden, a.qkv_bias);
  add({Kind::kLatentNorm, layer}, latent.rank);
  add({Kind::kLatentUp, layer}, a.heads * (a.unrotated_dim + latent.value_dim), latent.rank);
}

void Model::add_layer(int layer, bool moe) {
  const Architecture& a = architecture_;
  add({Kind::kAttentionNorm, layer}, a.hidden);
  if (a.latent) {
    add_latent_attention(layer, *a.latent);
  } else {
    add_attention(layer);
  }
  add_linear({Kind::kOutput, layer}, a.hidden, a.heads * a.value_dim(), a.output_bias);

  add({Kind::kMlpNorm, layer}, a.hidden);
  const int64_t width = moe ? a.expert_width : a.dense_width;
  if (moe) add_linear({Kind::kRouter, layer}, a.experts, a.hidden, a.router_bias);
  if (moe && a.sigmoid_router) add({Kind::kRouterCorrection, layer}, a.experts);
  add_linear({moe ? Kind::kExpertGate : Kind::kGate, layer}, width, a.hidden, a.mlp_bias);
  add_linear({moe ? Kind::kExpertUp : Kind::kUp, layer}, width, a.hidden, a.mlp_bias);
  add_linear({moe ? Kind::kExpertDown : Kind::kDown, layer}, a.hidden, width, a.mlp_bias);
  if (moe && a.shared_width > 0) {
    add({Kind::kSharedGate, layer}, a.shared_width, a.hidden);
    add({Kind::kSharedUp, layer}, a.shared_width, a.hidden);
    add({Kind::kSharedDown, layer}, a.hidden, a.shared_width);
  }
}

void Model::add_mtp_layer(int layer) {
  const Architecture& a = architecture_;
  if (a.mtp_vocabulary) add({Kind::kMtpEmbedding, layer}, a.vocab, a.hidden);
  add({Kind::kMtpEmbeddingNorm, layer}, a.hidden);
  add({Kind::kMtpHiddenNorm, layer}, a.hidden);
  add({Kind::kMtpMerge, layer}, a.hidden, 2 * a.hidden);
  add_layer(layer, true);
  add({Kind::kMtpFinalNorm, layer}, a.hidden);
  if (a.mtp_vocabulary) add({Kind::kMtpHead, layer}, a.vocab, a.hidden);
}

}  // namespace reloom

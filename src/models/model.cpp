#include "models/model.h"

#include <string_view>

namespace reloom {
namespace {

// In the order of Kind.
constexpr std::array<std::string_view, 19> kKindNames = {
    "embedding",       "final_norm",   "head",          "attention.norm",   "attention.q",
    "attention.k",     "attention.v",  "attention.out", "attention.q_norm", "attention.k_norm",
    "attention.sinks", "mlp.norm",     "mlp.gate",      "mlp.up",           "mlp.down",
    "router",          "experts.gate", "experts.up",    "experts.down",
};

// Keeps sums of sizes in bytes far from overflowing.
constexpr int64_t kMostValues = int64_t{1} << 42;

size_t slot_of(const Role& role) {
  const size_t first = static_cast<size_t>(role.layer - kNoLayer) * kKindNames.size();
  return (first + static_cast<size_t>(role.kind)) * 2 + (role.bias ? 1 : 0);
}

}  // namespace

bool Role::is_norm() const {
  return kind == Kind::kFinalNorm || kind == Kind::kAttentionNorm || kind == Kind::kQueryNorm ||
         kind == Kind::kKeyNorm || kind == Kind::kMlpNorm;
}

std::string Role::name() const {
  return fmt::format("{}{}{}", layer == kNoLayer ? "" : fmt::format("layers.{}.", layer),
                     kKindNames[static_cast<size_t>(kind)], bias ? ".bias" : "");
}

Dims Parameter::shape() const {
  Dims dims;
  if (role.per_expert()) dims.push_back(size[kExpert]);
  dims.push_back(size[kRow]);
  if (role.is_matrix()) dims.push_back(size[kColumn]);
  return dims;
}

Model::Model(Architecture architecture) : architecture_(std::move(architecture)) {
  index_by_slot_.resize(slot_of({.layer = layers()}));
  add({Kind::kEmbedding}, architecture_.vocab, architecture_.hidden);
  for (int layer = 0; layer < layers(); ++layer) add_layer(layer);
  add({Kind::kFinalNorm}, architecture_.hidden);
  if (!architecture_.tied_embeddings) add({Kind::kHead}, architecture_.vocab, architecture_.hidden);
}

std::optional<size_t> Model::find(const Role& role) const {
  return role.layer < layers() ? index_by_slot_[slot_of(role)] : std::nullopt;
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

void Model::add_layer(int layer) {
  const Architecture& a = architecture_;
  add({Kind::kAttentionNorm, layer}, a.hidden);
  add_linear({Kind::kQuery, layer}, a.heads * a.head_dim, a.hidden, a.qkv_bias);
  add_linear({Kind::kKey, layer}, a.kv_heads * a.head_dim, a.hidden, a.qkv_bias);
  add_linear({Kind::kValue, layer}, a.kv_heads * a.head_dim, a.hidden, a.qkv_bias);
  if (a.qk_norm) {
    add({Kind::kQueryNorm, layer}, a.head_dim);
    add({Kind::kKeyNorm, layer}, a.head_dim);
  }
  if (a.sinks) add({Kind::kSinks, layer}, a.heads);
  add_linear({Kind::kOutput, layer}, a.hidden, a.heads * a.head_dim, a.output_bias);

  add({Kind::kMlpNorm, layer}, a.hidden);
  const bool moe = a.layers[static_cast<size_t>(layer)].moe;
  const int64_t width = moe ? a.expert_width : a.dense_width;
  if (moe) add_linear({Kind::kRouter, layer}, a.experts, a.hidden, a.router_bias);
  add_linear({moe ? Kind::kExpertGate : Kind::kGate, layer}, width, a.hidden, a.mlp_bias);
  add_linear({moe ? Kind::kExpertUp : Kind::kUp, layer}, width, a.hidden, a.mlp_bias);
  add_linear({moe ? Kind::kExpertDown : Kind::kDown, layer}, a.hidden, width, a.mlp_bias);
}

}  // namespace reloom

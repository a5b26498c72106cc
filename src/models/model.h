#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "models/architecture.h"
#include "tensor/piece.h"

namespace reloom {

// What a parameter does. Layouts and the forward pass work from these, and not from families.
enum class Kind : std::uint8_t {
  kEmbedding,
  kFinalNorm,
  kHead,
  kAttentionNorm,
  kQuery,
  kKey,
  kValue,
  kOutput,
  kQueryNorm,
  kKeyNorm,
  kSinks,
  // Latent attention. Each head's rows of kLatentUp are its key's, then its value's.
  kQueryDown,
  kQueryDownNorm,
  kQueryUp,
  kLatentDown,  // The latent vector, then the rotated part of the key, which all heads share.
  kLatentNorm,
  kLatentUp,
  kMlpNorm,
  kGate,
  kUp,
  kDown,
  kRouter,
  kRouterCorrection,
  kSharedGate,
  kSharedUp,
  kSharedDown,
  // What a multi-token prediction layer has besides an MoE layer's parameters.
  kMtpEmbedding,
  kMtpEmbeddingNorm,
  kMtpHiddenNorm,
  kMtpMerge,
  kMtpFinalNorm,
  kMtpHead,
  // These come last.
  kExpertGate,
  kExpertUp,
  kExpertDown,
};

constexpr int kNoLayer = -1;

// Which parameter: a weight, or the bias that goes with it.
struct Role {
  Kind kind = Kind::kEmbedding;
  int layer = kNoLayer;
  bool bias = false;

  [[nodiscard]] Role with(Kind other) const { return {other, layer, bias}; }
  [[nodiscard]] bool per_expert() const { return kind >= Kind::kExpertGate; }
  [[nodiscard]] bool is_norm() const;
  [[nodiscard]] bool is_matrix() const {
    return !bias && !is_norm() && kind != Kind::kSinks && kind != Kind::kRouterCorrection;
  }
  [[nodiscard]] bool is_expert_matrix() const { return per_expert() && is_matrix(); }
  // A matrix of attention, a dense MLP or an expert: those that FP8 releases quantize.
  [[nodiscard]] bool is_projection() const;
  // Rounding it would change which experts are chosen.
  [[nodiscard]] bool needs_f32() const { return kind == Kind::kRouterCorrection; }
  // The name without the layer: "experts.down", "attention.q.bias".
  [[nodiscard]] std::string kind_name() const;
  // "layers.3.experts.down", "layers.3.attention.q.bias", "embedding".
  [[nodiscard]] std::string name() const;
};

// Never fused, sharded or packed. A matrix is [out, in].
struct Parameter {
  Role role;
  std::array<int64_t, 3> size{};  // By Axis.

  [[nodiscard]] Region whole() const {
    return {{{0, size[kExpert]}, {0, size[kRow]}, {0, size[kColumn]}}};
  }
  [[nodiscard]] int64_t values() const { return size[kExpert] * size[kRow] * size[kColumn]; }
  // Without the axes that it lacks.
  [[nodiscard]] Dims shape() const;
};

// The parameters that an architecture has, in the order that the forward pass meets them. Those of
// multi-token prediction come last, so that the others have the same indices without them.
class Model {
 public:
  explicit Model(Architecture architecture);

  [[nodiscard]] const Architecture& architecture() const { return architecture_; }
  [[nodiscard]] int layers() const { return static_cast<int>(architecture_.layers.size()); }
  // With those of multi-token prediction, which are numbered on from the others.
  [[nodiscard]] int all_layers() const {
    return layers() + static_cast<int>(architecture_.mtp_layers);
  }
  [[nodiscard]] bool is_mtp(const Role& role) const { return role.layer >= layers(); }
  [[nodiscard]] const std::vector<Parameter>& parameters() const { return parameters_; }
  const Parameter& operator[](size_t index) const { return parameters_[index]; }

  [[nodiscard]] std::optional<size_t> find(const Role& role) const;
  // For a parameter that must exist.
  [[nodiscard]] size_t index(const Role& role) const;

 private:
  void add(const Role& role, int64_t rows, int64_t columns = 1);
  void add_linear(const Role& role, int64_t outputs, int64_t inputs, bool bias);
  void add_attention(int layer);
  void add_latent_attention(int layer, const LatentAttention& latent);
  void add_layer(int layer, bool moe);
  void add_mtp_layer(int layer);

  Architecture architecture_;
  std::vector<Parameter> parameters_;
  std::vector<std::optional<size_t>> index_by_slot_;
};

}  // namespace reloom

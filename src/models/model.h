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
  kMlpNorm,
  kGate,
  kUp,
  kDown,
  kRouter,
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
  [[nodiscard]] bool is_matrix() const { return !bias && !is_norm() && kind != Kind::kSinks; }
  [[nodiscard]] bool is_expert_matrix() const { return per_expert() && is_matrix(); }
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

// The parameters that an architecture has, in the order that the forward pass meets them.
class Model {
 public:
  explicit Model(Architecture architecture);

  [[nodiscard]] const Architecture& architecture() const { return architecture_; }
  [[nodiscard]] int layers() const { return static_cast<int>(architecture_.layers.size()); }
  [[nodiscard]] const std::vector<Parameter>& parameters() const { return parameters_; }
  const Parameter& operator[](size_t index) const { return parameters_[index]; }

  [[nodiscard]] std::optional<size_t> find(const Role& role) const;
  // For a parameter that must exist.
  [[nodiscard]] size_t index(const Role& role) const;

 private:
  void add(const Role& role, int64_t rows, int64_t columns = 1);
  void add_linear(const Role& role, int64_t outputs, int64_t inputs, bool bias);
  void add_layer(int layer);

  Architecture architecture_;
  std::vector<Parameter> parameters_;
  std::vector<std::optional<size_t>> index_by_slot_;
};

}  // namespace reloom

#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "tensor/piece.h"

namespace reloom {

struct Module;

// What a parameter is for. Nothing outside a module or the forward pass needs to know more.
enum class Use : std::uint8_t {
  kProjection,  // A matrix of attention, an MLP or an expert: those that releases quantize.
  kEmbedding,
  kHead,
  kRouter,
  kMatrix,  // Any other.
  kNorm,
  kVector,
  kIndices,  // Whole numbers, such as a table of experts.
  kRaw,      // A carried model's: unknown.
};

enum class Tower : std::uint8_t { kMain, kMtp, kVision, kAudio };
constexpr size_t kTowers = 4;

constexpr int kNoLayer = -1;

// In each `head` of rows, `count` are rotated by position, from the `first`.
struct Rotated {
  int64_t head = 0;
  int64_t first = 0;
  int64_t count = 0;
};

// Never fused, sharded or packed. A matrix is [out, in].
struct Parameter {
  std::string name;  // "layers.3.attention.q.bias": the fingerprint's key.
  // Those of multi-token prediction are numbered on from the main tower's.
  int layer = kNoLayer;
  Tower tower = Tower::kMain;
  std::array<int64_t, 3> size{};  // By Axis.
  Dims shape{};                   // As declared. Any axes after the rows fold into columns.
  Use use = Use::kRaw;
  bool bias = false;  // It has a value for each row of a matrix, whose use it shares.
  bool per_expert = false;
  bool keep_f32 = false;     // Rounding it would change more than a little.
  bool centred = false;      // A norm that multiplies by 1 plus its value.
  bool may_be_zero = false;  // Throughout, as an offset is before training.
  bool unbounded = false;    // A bound, which may be zero or infinite.
  Rotated rotated{};
  // The parameter that stands in for it in a checkpoint that lacks it.
  std::optional<size_t> original{};

  const Module* module = nullptr;
  // Which use of a module in its tower's layers this is, for a stack that gives each a layer of its
  // own. kNoLayer for a parameter of the module that holds those layers.
  int block = kNoLayer;
  size_t stem = 0;  // The length of "layers.3.".

  // The name within its layer: "attention.q.bias".
  [[nodiscard]] std::string_view local_name() const { return std::string_view{name}.substr(stem); }
  [[nodiscard]] bool is_matrix() const { return !bias && use <= Use::kMatrix; }
  [[nodiscard]] bool is_projection() const { return !bias && use == Use::kProjection; }
  [[nodiscard]] bool is_expert_matrix() const { return per_expert && is_matrix(); }
  [[nodiscard]] bool needs_no_values() const { return centred || may_be_zero || unbounded; }
  [[nodiscard]] bool is_mtp() const { return tower == Tower::kMtp; }
  // Of the language model, and not of a tower that feeds it images or sound.
  [[nodiscard]] bool is_text() const { return tower <= Tower::kMtp; }

  [[nodiscard]] Region whole() const {
    return {{{0, size[kExpert]}, {0, size[kRow]}, {0, size[kColumn]}}};
  }
  [[nodiscard]] int64_t values() const { return size[kExpert] * size[kRow] * size[kColumn]; }
};

// "layers.3.attention.q" from "attention.q".
std::string parameter_name(Tower tower, int layer, std::string_view local);

}  // namespace reloom

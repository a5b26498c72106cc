#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/expression.h"
#include "base/json_fwd.h"
#include "codecs/plane.h"

// The `quantization_config` of compressed-tensors, as its releases have written it.
namespace reloom::compressed {

constexpr std::string_view kMethod = "compressed-tensors";

// How a config group stores its weights.
struct Weights {
  enum class Kind : std::uint8_t { kInteger, kFp8, kMxfp8, kNvfp4, kMxfp4 };

  Kind kind = Kind::kInteger;
  Block block{};
  // Of integers alone.
  int bits = 0;
  bool asymmetric = false;
  bool packed = false;
  bool reordered = false;
  bool compensated = false;

  bool operator==(const Weights&) const = default;
};

// Which modules a config gives to which weights.
class Targets {
 public:
  // Empty for another method's settings, or if they hold anything that Reloom cannot decode.
  static std::optional<Targets> read(const Json& settings);

  // Each once, however many groups have it.
  [[nodiscard]] const std::vector<Weights>& weights() const { return weights_; }
  // Whether the tensor may be held in weights()[place]. Where no target names its module, as when a
  // loader renames it, that is left to its planes.
  [[nodiscard]] bool gives(std::string_view tensor, size_t place) const;
  // Its place in weights(), if a target names the module or its class. It may still be ignored.
  [[nodiscard]] std::optional<size_t> weights_of(std::string_view module) const;

 private:
  void add(const Json& targets, const Weights& weights);
  [[nodiscard]] std::optional<size_t> by_name(const std::string& module) const;

  std::vector<Weights> weights_;
  std::map<std::string, size_t, std::less<>> names_;  // Of modules and of classes.
  std::map<std::string, std::pair<NameTest, size_t>> expressions_;
};

// A config group without its targets. Its activations need no calibration.
Json write_group(const Weights& weights);

}  // namespace reloom::compressed

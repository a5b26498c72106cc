#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/json_fwd.h"
#include "codecs/format.h"
#include "codecs/scheme.h"

namespace reloom {

// What an output holds, for its `quantization_config`. Modules are named as transformers does.
struct CodecUsage {
  struct Group {
    CodecPtr codec;
    std::vector<std::string> modules;
  };

  std::vector<Group> groups;
  std::vector<std::string> plain_modules;  // The linear ones that are not quantized.
};

// How `--quant` writes what some settings declare.
struct Prescription {
  static constexpr std::string_view kCalibrated =
      "its activations or its KV cache have scales that only calibration gives";
  static constexpr std::string_view kMixed = "it mixes encodings";

  std::string obstacle{};  // If it cannot, and only `--like` does.
  std::string scheme{};
  // For a linear module, given all the names that it goes by, and those of modules around it that
  // settings can only name for the sake of what is inside.
  std::function<bool(std::span<const std::string> names, std::span<const std::string> around)>
      quantizes{};
  // Otherwise loaders leave heads and routers alone, whatever the settings say.
  bool lists_all = false;
};

// One program's way to name planes and to write a `quantization_config`. The arithmetic is the
// codecs', which dialects share. `settings` is always a `quantization_config`.
class Dialect {
 public:
  Dialect(std::string its_name, std::string its_scope)
      : name(std::move(its_name)), scope(std::move(its_scope)) {}
  Dialect(const Dialect&) = delete;
  Dialect& operator=(const Dialect&) = delete;
  virtual ~Dialect() = default;

  // Each of its encodings, in the form that the bare name asks for.
  [[nodiscard]] virtual std::vector<CodecPtr> usual() const = 0;
  // False if `--quant` must name the dialect to get that encoding in it.
  [[nodiscard]] virtual bool suits_bare_name(std::string_view encoding) const;
  // The codecs that the settings declare. None if they are another dialect's, or declare anything
  // that Reloom cannot decode. Only malformed ones of its own are an error.
  [[nodiscard]] virtual std::vector<CodecPtr> read(const Json& settings) const = 0;

  // For a scheme with the name of one of usual(), and a source with these settings, which may be
  // null. An option that it cannot follow is an error, and by default it follows none.
  [[nodiscard]] virtual CodecPtr encoder(const Scheme& scheme, const Json& settings) const;
  // What other projections are written in, where routed experts are in this one. By default,
  // itself.
  [[nodiscard]] virtual CodecPtr beside_experts(const CodecPtr& codec) const;
  // Null if it cannot declare all that is used. The result is checked by reading it.
  [[nodiscard]] virtual Json write(const CodecUsage& usage) const;
  // For settings that it reads. By default, there is an obstacle.
  [[nodiscard]] virtual Prescription prescribe(const Json& settings) const;

  // Whether a tensor holds what calibration found, and no weight: a scale of activations or of the
  // KV cache.
  [[nodiscard]] virtual bool is_calibration(std::string_view tensor) const;

  std::string name;   // As an option of `--quant`: "compressed-tensors".
  std::string scope;  // For an error: the settings that it reads.
};

using DialectPtr = std::shared_ptr<const Dialect>;

// The options that an encoding takes.
struct SchemeOptions {
  bool block = false;
  bool asymmetric = false;
  bool e8m0 = false;
  bool activations = false;
  bool pow2 = false;
};
// Throws if the scheme has any other. Every encoding takes "nearest".
void check_scheme_options(const Scheme& scheme, const SchemeOptions& taken);

}  // namespace reloom

// transformers' `fbgemm_fp8`, which Llama 3.1 was released in: a scale for each channel.

#include "base/json.h"
#include "codecs/dialect.h"
#include "codecs/fp8.h"

namespace reloom {
namespace {

class FbgemmDialect final : public Dialect {
 public:
  FbgemmDialect() : Dialect("fbgemm", "fbgemm_fp8") {}

  // compressed-tensors holds the same, and more programs read it.
  [[nodiscard]] std::vector<CodecPtr> usual() const override { return {}; }

  [[nodiscard]] std::vector<CodecPtr> read(const Json& settings) const override {
    if (optional_value<std::string>(settings, "quant_method") != "fbgemm_fp8") return {};
    return {fp8_codec({.block = Fp8Form::kChannel, .search = true}, {name, {"", "_scale"}})};
  }

  [[nodiscard]] Json write(const CodecUsage& usage) const override {
    if (usage.groups.size() != 1) return nullptr;
    return {{"quant_method", "fbgemm_fp8"},
            {"activation_scale_ub", 1200.0},  // transformers' default, which vLLM lacks.
            {"modules_to_not_convert", usage.plain_modules}};
  }

  [[nodiscard]] bool is_calibration(std::string_view tensor) const override {
    return tensor.ends_with(".input_scale_ub");
  }
};

}  // namespace

DialectPtr fbgemm_dialect() { return std::make_shared<FbgemmDialect>(); }

}  // namespace reloom

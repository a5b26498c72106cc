// DeepSeek-V4's releases: MXFP4 experts among FP8 blocks with E8M0 scales, or, in the base models,
// FP8 blocks throughout with their powers of two in f32.

#include <memory>
#include <string>

#include "base/json.h"
#include "codecs/dialects/fp8_settings.h"

namespace reloom {
namespace {

class DeepseekV4Dialect final : public Dialect {
 public:
  DeepseekV4Dialect()
      : Dialect(std::string(fp8_settings::kDeepseek), "DeepSeek-V4's fp8 with mxfp4 experts") {}

  [[nodiscard]] std::vector<CodecPtr> usual() const override {
    return {encoder({"mxfp4"}, nullptr), encoder({"fp8-block"}, nullptr)};
  }

  [[nodiscard]] bool suits_bare_name(std::string_view /*encoding*/) const override { return false; }

  [[nodiscard]] std::vector<CodecPtr> read(const Json& settings) const override {
    return fp8_settings::read(settings);
  }

  [[nodiscard]] CodecPtr encoder(const Scheme& scheme, const Json& /*settings*/) const override {
    if (scheme.name == "mxfp4") {
      check_scheme_options(scheme, {.e8m0 = true});
      return fp8_settings::fp4_experts(fp8_settings::deepseek_naming(), scheme.search);
    }
    return fp8_codec(fp8_settings::form_with(fp8_settings::block_of(scheme), true,
                                             scheme.e8m0 ? DType::kF8E8M0 : DType::kF32),
                     fp8_settings::deepseek_naming());
  }

  [[nodiscard]] CodecPtr beside_experts(const CodecPtr& codec) const override {
    return codec->name == "mxfp4" ? encoder({.name = "fp8-block", .e8m0 = true}, nullptr) : codec;
  }

  [[nodiscard]] Json write(const CodecUsage& usage) const override {
    return fp8_settings::write(usage);
  }
};

}  // namespace

DialectPtr deepseek_v4_dialect() { return std::make_shared<DeepseekV4Dialect>(); }

}  // namespace reloom

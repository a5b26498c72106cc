// transformers' `fp8`, which DeepSeek's releases began, and its `mxfp8`.

#include <memory>
#include <string>

#include "base/json.h"
#include "codecs/dialects/fp8_settings.h"

namespace reloom {
namespace {

class Fp8Dialect final : public Dialect {
 public:
  Fp8Dialect() : Dialect(std::string(fp8_settings::kTransformers), "fp8 and mxfp8 in e4m3") {}

  [[nodiscard]] std::vector<CodecPtr> usual() const override {
    return {encoder({"fp8-block"}, nullptr), encoder({"fp8-tensor"}, nullptr),
            encoder({"mxfp8"}, nullptr)};
  }

  // vLLM looks for the others' scales under another name than transformers.
  [[nodiscard]] bool suits_bare_name(std::string_view encoding) const override {
    return encoding == "fp8-block";
  }

  [[nodiscard]] std::vector<CodecPtr> read(const Json& settings) const override {
    return fp8_settings::read(settings);
  }

  [[nodiscard]] CodecPtr encoder(const Scheme& scheme, const Json& settings) const override {
    return fp8_codec(form_for(scheme, settings), fp8_settings::inverse_naming());
  }

  [[nodiscard]] Json write(const CodecUsage& usage) const override {
    return fp8_settings::write(usage);
  }

  [[nodiscard]] bool is_calibration(std::string_view tensor) const override {
    return fp8_settings::is_calibration(tensor);
  }

 private:
  static Fp8Form form_for(const Scheme& scheme, const Json& settings) {
    if (scheme.name == "fp8-block") {
      // Values that did not change keep their place on a grid of powers of two.
      return fp8_settings::form_with(fp8_settings::block_of(scheme),
                                     scheme.e8m0 || fp8_settings::has_power_of_two_scales(settings),
                                     scheme.e8m0 ? DType::kF8E8M0 : DType::kF32);
    }
    const bool micro = scheme.name == "mxfp8";
    check_scheme_options(scheme, {.e8m0 = micro});
    return micro ? fp8_settings::form_with(Fp8Form::kMicroBlock, true, DType::kU8)
                 : fp8_settings::form_with(kWholeMatrix, false, DType::kF32);
  }
};

}  // namespace

DialectPtr fp8_dialect() { return std::make_shared<Fp8Dialect>(); }

}  // namespace reloom

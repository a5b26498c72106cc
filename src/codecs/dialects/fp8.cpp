// transformers' `fp8`, which DeepSeek's releases began, and its `mxfp8`.

#include <memory>
#include <string>

#include "base/json.h"
#include "codecs/dialects/fp8_settings.h"
#include "codecs/dialects/module_names.h"
#include "codecs/dialects/settings.h"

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

  [[nodiscard]] Prescription prescribe(const Json& settings) const override {
    if (word_of(settings, "activation_scheme") == "static") {
      return {.obstacle = std::string(Prescription::kCalibrated)};
    }
    const CodecPtr codec = read(settings).front();
    if (codec->name != "fp8-block") {
      return {.obstacle = "its config does not say what its scales are called"};
    }
    ModuleNames plain;
    plain.add(find_value(settings, "modules_to_not_convert"));
    plain.add(find_value(settings, "ignored_layers"));
    const Block block = fp8_form(*codec)->block;
    return {.scheme = fmt::format("fp8-block:block={}x{}{}", block.rows, block.columns,
                                  fp8_settings::has_power_of_two_scales(settings) ? ",pow2" : ""),
            .quantizes = [plain](auto names, auto around) {
              return !plain.end(names) && !plain.end(around);
            }};
  }

  [[nodiscard]] bool is_calibration(std::string_view tensor) const override {
    return fp8_settings::is_calibration(tensor);
  }

 private:
  static Fp8Form form_for(const Scheme& scheme, const Json& settings) {
    if (scheme.name == "fp8-block") {
      // Values that did not change keep their place on a grid of powers of two.
      return fp8_settings::form_with(
          fp8_settings::block_of(scheme),
          scheme.e8m0 || scheme.pow2 || fp8_settings::has_power_of_two_scales(settings),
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

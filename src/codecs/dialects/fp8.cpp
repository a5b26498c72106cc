// transformers' `fp8`, which DeepSeek's releases began.

#include "codecs/fp8.h"

#include <algorithm>

#include "base/json.h"
#include "codecs/dialect.h"

namespace reloom {
namespace {

constexpr int64_t kLargestSide = 1024;

bool declares_blocks(const Json& settings) {
  if (optional_value<std::string>(settings, "quant_method") != "fp8") return false;
  const auto format = optional_value<std::string>(settings, "fmt").value_or("e4m3");
  return (format == "e4m3" || format == "float8_e4m3fn") &&
         optional_value<std::string>(settings, "activation_scheme").value_or("dynamic") ==
             "dynamic" &&
         find_value(settings, "weight_block_size") != nullptr;
}

Block read_block(const Json& settings) {
  const Json* size = find_value(settings, "weight_block_size");
  if (!size->is_array() || size->size() != 2) {
    fail("weight_block_size is {}, not two numbers", json_brief(*size));
  }
  const Block block{json_as<int64_t>((*size)[0], "weight_block_size"),
                    json_as<int64_t>((*size)[1], "weight_block_size")};
  if (std::min(block.rows, block.columns) < 1 ||
      std::max(block.rows, block.columns) > kLargestSide) {
    fail("weight_block_size is {}; each side must be from 1 to {}", json_brief(*size),
         kLargestSide);
  }
  return block;
}

bool has_power_of_two_scales(const Json& settings) {
  return settings.is_object() && optional_value<std::string>(settings, "scale_fmt") == "ue8m0";
}

class Fp8Dialect final : public Dialect {
 public:
  Fp8Dialect() : Dialect("fp8", "fp8 in e4m3, with dynamic activations and a weight_block_size") {}

  [[nodiscard]] std::vector<CodecPtr> usual() const override { return {in_form({})}; }

  [[nodiscard]] std::vector<CodecPtr> read(const Json& settings) const override {
    if (!declares_blocks(settings)) return {};
    return {in_form({read_block(settings), has_power_of_two_scales(settings)})};
  }

  // Values that did not change keep their place on a grid of powers of two.
  [[nodiscard]] CodecPtr encoder(const Scheme& scheme, const Json& settings) const override {
    check_scheme_options(scheme, {});
    return in_form({.power_of_two = has_power_of_two_scales(settings)});
  }

  [[nodiscard]] Json write(const CodecUsage& usage) const override {
    const Fp8Form* form = fp8_form(*usage.groups.front().codec);
    if (form == nullptr) return nullptr;
    Json settings = {{"quant_method", "fp8"},
                     {"fmt", "e4m3"},
                     {"activation_scheme", "dynamic"},
                     {"weight_block_size", {form->block.rows, form->block.columns}},
                     {"modules_to_not_convert", usage.plain_modules}};
    if (form->power_of_two) settings["scale_fmt"] = "ue8m0";
    return settings;
  }

 private:
  [[nodiscard]] CodecPtr in_form(const Fp8Form& form) const {
    return fp8_codec(form, {name, {"", "_scale_inv"}});
  }
};

}  // namespace

DialectPtr fp8_dialect() { return std::make_shared<Fp8Dialect>(); }

}  // namespace reloom

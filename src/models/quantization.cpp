#include "models/quantization.h"

#include "base/error.h"
#include "base/json.h"
#include "models/family.h"

namespace reloom {
namespace {

constexpr std::int64_t kLargestBlockSide = 1024;

Fp8Block read_fp8_block(const Json& settings) {
  const auto format = optional_value<std::string>(settings, "fmt").value_or("e4m3");
  const auto scheme =
      optional_value<std::string>(settings, "activation_scheme").value_or("dynamic");
  const Json* size = find_value(settings, "weight_block_size");
  if (format != "e4m3" || scheme != "dynamic" || size == nullptr || !size->is_array() ||
      size->size() != 2) {
    fail(
        "unsupported quantization: Reloom reads fp8 in e4m3, with dynamic activations and a "
        "weight_block_size of two numbers, but the config has {}",
        json_brief(settings));
  }
  const Fp8Block block{json_as<std::int64_t>((*size)[0], "weight_block_size"),
                       json_as<std::int64_t>((*size)[1], "weight_block_size")};
  if (std::min(block.rows, block.columns) < 1 ||
      std::max(block.rows, block.columns) > kLargestBlockSide) {
    fail("weight_block_size is {}; each side must be from 1 to {}", json_brief(*size),
         kLargestBlockSide);
  }
  return block;
}

}  // namespace

void require_encoding(Encoding encoding, const Settings& model) {
  const bool has_mxfp4 = model.family->find(ExpertForm::kMxfp4) != nullptr;
  if (has_mxfp4 != (encoding == Encoding::kMxfp4)) {
    fail("unsupported quantization '{}' for {}: transformers and the engines load it in {}",
         name_of(encoding), model.family->model_type, has_mxfp4 ? "mxfp4" : "fp8-block");
  }
}

std::optional<Quantization> read_quantization(const Json& config, const Settings& model) {
  const Json* settings = find_value(config, "quantization_config");
  if (settings == nullptr) return std::nullopt;
  const auto method = optional_value<std::string>(*settings, "quant_method").value_or("unnamed");
  if (method != "mxfp4" && method != "fp8") {
    fail("unsupported quantization '{}'; Reloom reads bf16, f16, f32, mxfp4 and block fp8", method);
  }
  const Encoding encoding = method == "fp8" ? Encoding::kFp8 : Encoding::kMxfp4;
  require_encoding(encoding, model);
  return Quantization{encoding, method == "fp8" ? read_fp8_block(*settings) : Fp8Block{}};
}

}  // namespace reloom

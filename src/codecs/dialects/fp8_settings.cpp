#include "codecs/dialects/fp8_settings.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "base/json.h"
#include "codecs/dialects/settings.h"
#include "codecs/mxfp4.h"

namespace reloom::fp8_settings {
namespace {

constexpr int64_t kLargestSide = 1024;
constexpr std::string_view kBlockKey = "weight_block_size";

// AutoFP8's, which is the only one that vLLM reads for a whole tensor.
Naming plain_naming() { return {std::string(kTransformers), {"", "_scale"}}; }
Naming mistral_naming() {
  return {std::string(kTransformers), {"weight", "qscale_weight"}, "weight"};
}

bool is_decodable(const Json& settings) {
  const std::string format = word_of(settings, "fmt", "e4m3");
  const std::string activations = word_of(settings, "activation_scheme", "dynamic");
  // These give the experts or the embeddings planes of yet another kind.
  const auto departs = [&](std::string_view key) {
    const Json* value = find_value(settings, key);
    return value != nullptr && !value->empty() && *value != "fp8";
  };
  // GPTQModel gives its planes the same names, but divides by the scales.
  const bool divides = find_value(settings, "weight_scale_semantics") != nullptr ||
                       find_value(settings, "weight_scale_method") != nullptr;
  return is_one_of(format, {"e4m3", "float8_e4m3fn"}) &&
         is_one_of(activations, {"dynamic", "static"}) && !divides &&
         std::ranges::none_of(std::array{"store_dtype", "moe_quant_algo", "modules_to_convert"},
                              departs);
}

Block read_block(const Json& size) {
  if (!size.is_array() || size.size() != 2) {
    fail("weight_block_size is {}, not two numbers", json_brief(size));
  }
  const Block block{json_as<int64_t>(size[0], kBlockKey), json_as<int64_t>(size[1], kBlockKey)};
  if (std::min(block.rows, block.columns) < 1 ||
      std::max(block.rows, block.columns) > kLargestSide) {
    fail("weight_block_size is {}; each side must be from 1 to {}", json_brief(size), kLargestSide);
  }
  return block;
}

std::vector<CodecPtr> read_whole_tensors(const Json& settings) {
  const Fp8Form form = form_with(kWholeMatrix, has_power_of_two_scales(settings), DType::kF32);
  std::vector<CodecPtr> declared = {fp8_codec(form, plain_naming()),
                                    fp8_codec(form, inverse_naming()),
                                    fp8_codec(form, mistral_naming())};
  // The first names a missing scale. transformers saves a null where AutoFP8 has no key.
  if (settings.contains(kBlockKey)) std::swap(declared[0], declared[1]);
  return declared;
}

bool is_own(const Codec& codec) {
  return codec.dialect == kTransformers || codec.dialect == kDeepseek;
}

}  // namespace

Naming inverse_naming() { return {std::string(kTransformers), {"", "_scale_inv"}}; }

Naming deepseek_naming() { return {std::string(kDeepseek), {"weight", "scale"}, "weight"}; }

Fp8Form form_with(const Block& block, bool power_of_two, DType written) {
  Fp8Form form{.block = block, .power_of_two = power_of_two, .scales = {written}};
  for (const DType dtype : {DType::kF32, DType::kBF16, DType::kF16, DType::kF8E8M0, DType::kU8}) {
    if (dtype != written) form.scales.push_back(dtype);
  }
  if (block == kWholeMatrix) form.scale_axes = 0;
  return form;
}

Block block_of(const Scheme& scheme) {
  check_scheme_options(scheme, {.block = true, .e8m0 = true, .pow2 = true});
  const Block block = scheme.block.value_or(Fp8Form().block);
  if (block == Fp8Form::kChannel) fail("for a scale to each channel, use --quant fp8-channel");
  if (std::max(block.rows, block.columns) > kLargestSide) {
    fail("each side of an fp8-block block must be from 1 to {}", kLargestSide);
  }
  return block;
}

CodecPtr fp4_experts(Naming naming, bool search) {
  return mxfp4_codec(
      {.codes = {DType::kI8, DType::kF4}, .scales = {DType::kF8E8M0, DType::kU8}, .search = search},
      std::move(naming));
}

bool has_power_of_two_scales(const Json& settings) {
  return settings.is_object() && optional_value<std::string>(settings, "scale_fmt") == "ue8m0";
}

std::vector<CodecPtr> read(const Json& settings) {
  const auto method = optional_value<std::string>(settings, "quant_method");
  if ((method != "fp8" && method != "mxfp8") || !is_decodable(settings)) return {};
  const Json* size = find_value(settings, kBlockKey);
  if (method == "mxfp8") {
    const Block block = size != nullptr ? read_block(*size) : Fp8Form::kMicroBlock;
    const Fp8Form form = form_with(block, true, DType::kU8);
    return {fp8_codec(form, inverse_naming()), fp8_codec(form, plain_naming())};
  }
  if (size == nullptr) return read_whole_tensors(settings);
  const Fp8Form form = form_with(read_block(*size), has_power_of_two_scales(settings), DType::kF32);
  // DeepSeek-V4's config says that its experts are FP4 outside these settings, or nowhere.
  return {fp8_codec(form, inverse_naming()), fp8_codec(form, deepseek_naming()),
          fp8_codec(form, mistral_naming()), fp4_experts(deepseek_naming(), true),
          fp4_experts(inverse_naming(), true)};
}

Json write(const CodecUsage& usage) {
  Fp8Form form{.power_of_two = true};  // For FP4 experts alone.
  bool has_fp4 = false;
  for (const CodecUsage::Group& group : usage.groups) {
    if (!is_own(*group.codec)) return nullptr;
    const Fp8Form* own = fp8_form(*group.codec);
    if (own != nullptr) form = *own;
    has_fp4 = has_fp4 || own == nullptr;
  }
  const bool micro = form.block == Fp8Form::kMicroBlock && form.scales.front() == DType::kU8;
  Json settings = {{"quant_method", micro ? "mxfp8" : "fp8"},
                   {"fmt", "e4m3"},
                   {"activation_scheme", "dynamic"},
                   {kBlockKey, {form.block.rows, form.block.columns}},
                   {"modules_to_not_convert", usage.plain_modules}};
  if (form.block == kWholeMatrix) settings[kBlockKey] = nullptr;
  if (form.power_of_two) settings["scale_fmt"] = "ue8m0";
  if (has_fp4) settings["expert_dtype"] = "fp4";
  return settings;
}

bool is_calibration(std::string_view tensor) {
  constexpr auto kEnds = std::to_array<std::string_view>(
      {".input_scale", ".activation_scale", "_proj_activation_scale", ".qscale_act", ".q_scale",
       ".k_scale", ".v_scale", ".kv_scale", ".prob_scale", "_proj.output_scale",
       ".prob_output_scale", ".self_attn.q.scale", ".k_cache.scale", ".v_cache.scale"});
  return std::ranges::any_of(kEnds, [&](std::string_view end) { return tensor.ends_with(end); });
}

}  // namespace reloom::fp8_settings

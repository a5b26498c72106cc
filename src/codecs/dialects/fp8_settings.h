#pragma once

#include <string_view>
#include <vector>

#include "codecs/dialect.h"
#include "codecs/fp8.h"

// What transformers' `fp8` and DeepSeek-V4's form share. One config declares both, and only the
// planes' names tell them apart.
namespace reloom::fp8_settings {

constexpr std::string_view kTransformers = "fp8";
constexpr std::string_view kDeepseek = "deepseek-v4";

// transformers' names: "weight", and "weight_scale_inv" beside it, which multiplies all the same.
Naming inverse_naming();
// DeepSeek's: "weight" and "scale".
Naming deepseek_naming();

// With every dtype of scales that is read, and this one written.
Fp8Form form_with(const Block& block, bool power_of_two, DType written);
// The block that `--quant` asks for, or 128 x 128.
Block block_of(const Scheme& scheme);
CodecPtr fp4_experts(Naming naming, bool search);

bool has_power_of_two_scales(const Json& settings);
std::vector<CodecPtr> read(const Json& settings);
Json write(const CodecUsage& usage);
bool is_calibration(std::string_view tensor);

}  // namespace reloom::fp8_settings

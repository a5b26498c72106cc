#include "models/quantization.h"

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "codecs/registry.h"
#include "models/carried.h"

namespace reloom {
namespace {

bool has_rows_for(const Family& family, const Codec& codec) {
  const CodecPtr packed = packed_codec(family);
  return !codec.needs_rows || (packed && packed->decodes_like(codec));
}

// transformers holds their experts in one tensor a layer, and has no rule that joins any others.
constexpr auto kNeverJoined =
    std::to_array<std::string_view>({"granitemoe", "qwen3_vl_moe", "gemma4", "gemma4_text"});

// transformers decodes compressed-tensors' experts as it joins them, from packed codes or FP8 rows
// and one plane of scales.
bool is_decoded_as_joined(const Codec& codec) {
  if (codec.dialect != "compressed-tensors") return true;
  if (codec.name == "fp8-channel" || codec.name == "fp8-tensor") return true;
  for (size_t plane = 0; plane < codec.planes.size(); ++plane) {
    const std::string name = codec.plane_name(plane, "weight");
    if (name != "weight_packed" && name != "weight_scale" && name != "weight_shape") return false;
  }
  return true;
}

}  // namespace

CodecPtr packed_codec(const Family& family) {
  const ExpertRows* rows = family.find(ExpertForm::kPacked);
  if (rows == nullptr) return nullptr;
  const auto place =
      std::ranges::find_if(rows->places, [](const Place& each) { return each.codec != nullptr; });
  return place == rows->places.end() ? nullptr : place->codec();
}

bool states_expert_dtype(const Model& model) { return model.model_type() == "deepseek_v4"; }

CodecPtr codec_for(const Model& model, Scheme scheme, const Json& config) {
  if (states_expert_dtype(model) && scheme.name == "mxfp4" && scheme.dialect.empty()) {
    scheme.dialect = "deepseek-v4";
  }
  const Json stated = with_quantization_on_top(config);
  const CodecPtr packed = model.is_carried() ? nullptr : packed_codec(*model.settings().family);
  const bool packs = packed && packed->name == scheme.name &&
                     (scheme.dialect.empty() || scheme.dialect == packed->dialect);
  CodecPtr codec = find_encoder(scheme, stated, packs);
  if (!codec) fail("unsupported quantization '{}' for {}", scheme.name, model.model_type());
  return codec;
}

std::string note_on_experts(const Family& family, const Codec& codec, bool quantized) {
  constexpr std::string_view kStart = "warning: vLLM loads this model, but transformers";
  const bool joins = std::ranges::count(kNeverJoined, family.model_type) == 0;
  if (quantized && !joins) {
    return fmt::format(
        "{} leaves a {}'s quantized experts random; for that, add --quant-except experts", kStart,
        family.model_type);
  }
  if (quantized && !is_decoded_as_joined(codec)) {
    return fmt::format(
        "{} misreads or refuses experts in this form of {}; it loads them in int4 and fp8-channel",
        kStart, codec.name);
  }
  const bool apart =
      family.experts.front().places.back().names.find("{}") != std::string_view::npos;
  if (!quantized && apart && codec.dialect == "compressed-tensors" &&
      !codec.name.starts_with("fp8") && codec.name != "mxfp8") {
    return fmt::format("{} leaves experts random that are not quantized beside {}", kStart,
                       codec.name);
  }
  return "";
}

Json with_quantization_on_top(const Json& config) {
  constexpr std::string_view kKey = "quantization_config";
  const Json* settings = find_value(config, kKey);
  if (settings == nullptr || settings->empty()) settings = find_value(text_config(config), kKey);
  Json stated = config;
  if (settings != nullptr) stated[kKey] = *settings;
  return stated;
}

std::vector<CodecPtr> read_codecs(const Json& config, const Family& family) {
  std::vector<CodecPtr> declared = declared_codecs(with_quantization_on_top(config));
  for (const CodecPtr& codec : declared) {
    if (has_rows_for(family, *codec)) continue;
    fail("unsupported quantization '{}' for {}: only {}'s experts are held in that form of it",
         codec->name, family.model_type, codec->dialect);
  }
  return declared;
}

bool can_decode(const Json& config, const Family& family) {
  const Json stated = with_quantization_on_top(config);
  return is_known_quantization(stated) &&
         std::ranges::all_of(declared_codecs(stated),
                             [&](const CodecPtr& codec) { return has_rows_for(family, *codec); });
}

}  // namespace reloom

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

std::string note_on_quantized_experts(const Family& family, const Codec& codec) {
  if (std::ranges::count(kNeverJoined, family.model_type) == 0) return "";
  return fmt::format(
      "warning: experts in {} are written one by one, as llm-compressor does. vLLM loads them, but "
      "transformers leaves {}'s experts random; --quant-except experts keeps them as they are",
      codec.name, family.model_type);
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

#include "models/quantization.h"

#include <algorithm>
#include <string>
#include <vector>

#include "base/text.h"
#include "codecs/registry.h"

namespace reloom {
namespace {

// A family with rows for packed experts is loaded in no other codec.
std::vector<CodecPtr> encoders_for(const Family& family) {
  if (CodecPtr packed = packed_codec(family)) return {packed};
  std::vector<CodecPtr> found;
  for (const CodecPtr& codec : codecs()) {
    if (!codec->needs_rows && codec->writing == Codec::Writing::kByEncoding) found.push_back(codec);
  }
  return found;
}

bool has_rows_for(const Family& family, const Codec& codec) {
  const CodecPtr packed = packed_codec(family);
  return !codec.needs_rows || (packed && packed->decodes_like(codec));
}

[[noreturn]] void fail_unsupported(const Family& family, std::string_view name) {
  std::vector<std::string> names;
  for (const CodecPtr& codec : encoders_for(family)) names.push_back(codec->name);
  fail("unsupported quantization '{}' for {}: transformers and the engines load it in {}", name,
       family.model_type, join(names, ", "));
}

}  // namespace

CodecPtr packed_codec(const Family& family) {
  const ExpertRows* rows = family.find(ExpertForm::kPacked);
  if (rows == nullptr) return nullptr;
  const auto place =
      std::ranges::find_if(rows->places, [](const Place& each) { return each.codec != nullptr; });
  return place == rows->places.end() ? nullptr : place->codec();
}

CodecPtr codec_for(const Model& model, const Scheme& scheme, const Json& config) {
  const Family& family = model.family("quantizing");
  CodecPtr codec = find_encoder(scheme, config, packed_codec(family) != nullptr);
  if (!codec) fail_unsupported(family, scheme.name);
  return codec;
}

std::vector<CodecPtr> read_codecs(const Json& config, const Family& family) {
  std::vector<CodecPtr> declared = declared_codecs(config);
  for (const CodecPtr& codec : declared) {
    if (!has_rows_for(family, *codec)) fail_unsupported(family, codec->name);
  }
  return declared;
}

bool can_decode(const Json& config, const Family& family) {
  return is_known_quantization(config) &&
         std::ranges::all_of(declared_codecs(config),
                             [&](const CodecPtr& codec) { return has_rows_for(family, *codec); });
}

}  // namespace reloom

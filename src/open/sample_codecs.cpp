#include "open/sample_codecs.h"

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "base/expression.h"
#include "base/json.h"
#include "codecs/codec.h"
#include "layouts/hf.h"
#include "models/quantization.h"
#include "models/tensor_names.h"

namespace reloom {
namespace {

// For the modules that the settings leave unquantized, in any dialect's spelling.
std::vector<NameTest> exceptions_in(const Json& settings) {
  std::vector<NameTest> tests;
  for (const char* key :
       {"modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"}) {
    for (const Json& each : settings.value(key, Json())) {
      const auto text = json_as<std::string>(each, key);
      tests.push_back(text.starts_with("re:") ? python_expression(text.substr(3), Matched::kStart)
                                              : [text](const std::string& module) {
                                                  return matches_parts(text, module);
                                                });
    }
  }
  return tests;
}

// DeepSeek-V4's config names one encoding, and that of its experts beside it.
CodecPtr first_for(const std::string& tensor, const Json& config,
                   std::span<const CodecPtr> declared) {
  const auto says_fp4 = [](const Json& object) {
    return optional_value<std::string>(object, "expert_dtype") == "fp4";
  };
  const bool fp4 = !experts_module(tensor).empty() &&
                   (says_fp4(config) || says_fp4(config.at("quantization_config")));
  const auto found = std::ranges::find_if(declared, [&](const CodecPtr& codec) {
    return codec->applies_to(tensor) && (!fp4 || codec->name == "mxfp4");
  });
  return found == declared.end() ? nullptr : *found;
}

}  // namespace

void mark_quantized(const Model& model, const Json& config, std::span<const CodecPtr> declared,
                    const Layout& layout, Container& container) {
  const Json stated = with_quantization_on_top(config);
  const std::vector<NameTest> exceptions = exceptions_in(stated.at("quantization_config"));
  // Its releases have their own names for planes.
  std::vector<CodecPtr> ordered(declared.begin(), declared.end());
  std::stable_partition(ordered.begin(), ordered.end(), [&](const CodecPtr& codec) {
    return states_expert_dtype(model) == (codec->dialect == "deepseek-v4");
  });
  std::vector<CodecPtr> by_parameter(model.parameters().size());
  const auto is_projection = [&](const Piece& each) {
    return model[each.parameter].is_projection();
  };
  // Configs name modules, so they meet experts one by one.
  for (const StoredTensor& tensor : hf_layout(model, {ExpertForm::kApart})) {
    const std::string module(parent_of(tensor.name));
    const auto names_it = [&](const NameTest& test) { return test(module); };
    if (!std::ranges::all_of(tensor.pieces, is_projection) ||
        std::ranges::any_of(exceptions, names_it)) {
      continue;
    }
    const CodecPtr codec = first_for(tensor.name, stated, ordered);
    if (codec && codec->writing != Codec::Writing::kByEncoding) {
      fail("Reloom reads {} but cannot write it; take quantization_config out", codec->name);
    }
    for (const Piece& piece : tensor.pieces) by_parameter[piece.parameter] = codec;
  }
  for (const StoredTensor& tensor : layout) {
    if (const CodecPtr& codec = by_parameter[tensor.pieces.front().parameter]) {
      container[tensor.name].computed_from = Format{DType::kBF16, codec};
    }
  }
}

}  // namespace reloom

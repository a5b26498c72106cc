#include "codecs/registry.h"

#include <algorithm>
#include <utility>

#include "base/json.h"
#include "base/made_once.h"
#include "base/text.h"

namespace reloom {

// Each is defined in a file of its own.
CodecPtr mxfp4_codec();
CodecPtr fp8_block_codec();

namespace {

std::vector<CodecPtr>& registered() {
  return made_once([] { return std::vector{mxfp4_codec(), fp8_block_codec()}; });
}

std::vector<CodecPtr> read_settings(const Json& settings) {
  std::vector<CodecPtr> declared;
  for (const CodecPtr& codec : codecs()) {
    for (CodecPtr& form : codec->read_config(settings)) declared.push_back(std::move(form));
  }
  return declared;
}

bool declares_all(const Json& settings, const CodecUsage& usage) {
  const std::vector<CodecPtr> declared = read_settings(settings);
  return std::ranges::all_of(usage.groups, [&](const CodecUsage::Group& group) {
    return std::ranges::any_of(
        declared, [&](const CodecPtr& codec) { return codec->decodes_like(*group.codec); });
  });
}

}  // namespace

std::span<const CodecPtr> codecs() { return registered(); }

void add_codec(CodecPtr codec) { registered().push_back(std::move(codec)); }

std::vector<std::string> encoder_names() {
  std::vector<std::string> names;
  for (const CodecPtr& codec : codecs()) {
    if (codec->writing == Codec::Writing::kByEncoding &&
        std::ranges::count(names, codec->name) == 0) {
      names.push_back(codec->name);
    }
  }
  return names;
}

bool is_known_quantization(const Json& config) {
  const Json* settings = find_value(config, "quantization_config");
  return settings == nullptr || settings->empty() || !read_settings(*settings).empty();
}

std::vector<CodecPtr> declared_codecs(const Json& config) {
  const Json* settings = find_value(config, "quantization_config");
  if (settings == nullptr || settings->empty()) return {};
  std::vector<CodecPtr> declared = read_settings(*settings);
  if (!declared.empty()) return declared;
  std::vector<std::string> known;
  for (const CodecPtr& codec : codecs()) {
    known.push_back(codec->scope.empty() ? codec->name : codec->scope);
  }
  fail("unsupported quantization '{}': the config has {}, but Reloom reads {}",
       optional_value<std::string>(*settings, "quant_method").value_or("unnamed"),
       json_brief(*settings), join(known, "; "));
}

Json declare_codecs(const CodecUsage& usage) {
  std::vector<std::string> names;
  for (const CodecUsage::Group& group : usage.groups) {
    Json settings = group.codec->write_config(usage);
    if (!settings.is_null() && declares_all(settings, usage)) return settings;
    names.push_back(group.codec->name);
  }
  fail("no quantization_config can declare {} together; name one with --quant, or none",
       join(names, " and "));
}

}  // namespace reloom

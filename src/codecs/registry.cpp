#include "codecs/registry.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/json.h"
#include "base/made_once.h"
#include "base/text.h"
#include "codecs/dialects/settings.h"

namespace reloom {

// Each is defined in a file of its own, in dialects/.
DialectPtr gpt_oss_dialect();
DialectPtr fp8_dialect();
DialectPtr compressed_tensors_dialect();
DialectPtr deepseek_v4_dialect();
DialectPtr fbgemm_dialect();
DialectPtr modelopt_dialect();
DialectPtr gptq_dialect();
DialectPtr awq_dialect();
DialectPtr bitsandbytes_dialect();

namespace {

struct Registry {
  std::vector<DialectPtr> dialects;
  std::vector<CodecPtr> codecs;

  void add(DialectPtr dialect) {
    std::ranges::move(dialect->usual(), std::back_inserter(codecs));
    dialects.push_back(std::move(dialect));
  }
};

Registry& registry() {
  return made_once([] {
    Registry made;
    made.add(gpt_oss_dialect());
    made.add(fp8_dialect());
    made.add(compressed_tensors_dialect());
    made.add(deepseek_v4_dialect());
    made.add(fbgemm_dialect());
    made.add(modelopt_dialect());
    made.add(gptq_dialect());
    made.add(awq_dialect());
    made.add(bitsandbytes_dialect());
    return made;
  });
}

std::vector<CodecPtr> read_settings(const Json& settings) {
  if (rotates(settings)) return {};
  for (const DialectPtr& dialect : dialects()) {
    if (std::vector<CodecPtr> declared = dialect->read(settings); !declared.empty())
      return declared;
  }
  return {};
}

bool declares_all(const Json& settings, const CodecUsage& usage) {
  const std::vector<CodecPtr> declared = read_settings(settings);
  return std::ranges::all_of(usage.groups, [&](const CodecUsage::Group& group) {
    return std::ranges::any_of(
        declared, [&](const CodecPtr& codec) { return codec->decodes_like(*group.codec); });
  });
}

}  // namespace

std::span<const DialectPtr> dialects() { return registry().dialects; }

std::span<const CodecPtr> codecs() { return registry().codecs; }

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

CodecPtr find_encoder(const Scheme& scheme, const Json& config, bool packed) {
  std::vector<std::string> others;
  for (const CodecPtr& codec : codecs()) {
    if (codec->name != scheme.name || codec->needs_rows != packed ||
        codec->writing != Codec::Writing::kByEncoding) {
      continue;
    }
    const Dialect& dialect = dialect_of(*codec);
    if (scheme.dialect.empty() ? dialect.suits_bare_name(scheme.name)
                               : scheme.dialect == dialect.name) {
      const Json* settings = find_value(config, "quantization_config");
      return dialect.encoder(scheme, settings != nullptr ? *settings : Json());
    }
    others.push_back(codec->dialect);
  }
  if (others.empty()) return nullptr;
  fail("'{}' is neither an option of {} nor a form that it is written in, which are {}",
       scheme.dialect, scheme.name, join(others, ", "));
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
  for (const DialectPtr& dialect : dialects()) known.push_back(dialect->scope);
  fail("unsupported quantization '{}': the config has {}, but Reloom reads {}",
       optional_value<std::string>(*settings, "quant_method").value_or("unnamed"),
       json_brief(*settings), join(known, "; "));
}

Json declare_codecs(const CodecUsage& usage) {
  std::vector<std::string> names;
  for (const CodecUsage::Group& group : usage.groups) {
    Json settings = dialect_of(*group.codec).write(usage);
    if (!settings.is_null() && declares_all(settings, usage)) return settings;
    names.push_back(group.codec->name);
  }
  fail("no quantization_config can declare {} together; name one with --quant, or none",
       join(names, " and "));
}

const Dialect& dialect_of(const Codec& codec) {
  for (const DialectPtr& dialect : dialects()) {
    if (dialect->name == codec.dialect) return *dialect;
  }
  fail("internal error: there is no dialect '{}'", codec.dialect);
}

}  // namespace reloom

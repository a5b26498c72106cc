// compressed-tensors, which llm-compressor writes and vLLM reads.

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include "base/json.h"
#include "codecs/dialect.h"
#include "codecs/dialects/compressed_tensors_config.h"
#include "codecs/dialects/module_names.h"
#include "codecs/dialects/module_patterns.h"
#include "codecs/fp8.h"
#include "codecs/integers.h"
#include "codecs/mxfp4.h"
#include "codecs/nvfp4.h"

namespace reloom {
namespace compressed {
namespace {

constexpr std::array<std::pair<std::string_view, Weights>, 8> kUsual = {{
    {"fp8-block", {Weights::Kind::kFp8, {128, 128}}},
    {"fp8-channel", {Weights::Kind::kFp8, Fp8Form::kChannel}},
    {"fp8-tensor", {Weights::Kind::kFp8, kWholeMatrix}},
    {"int4", {.block = {1, 128}, .bits = 4, .packed = true}},
    {"int8", {.block = {1, 128}, .bits = 8, .packed = true}},
    {"nvfp4", {Weights::Kind::kNvfp4, {1, 16}}},
    {"mxfp4", {Weights::Kind::kMxfp4, {1, 32}}},
    {"mxfp8", {Weights::Kind::kMxfp8, Fp8Form::kMicroBlock}},
}};

std::vector<DType> scale_dtypes(DType written) {
  std::vector<DType> dtypes = {DType::kBF16, DType::kF16, DType::kF32};
  if (const auto own = std::ranges::find(dtypes, written); own != dtypes.end()) {
    std::iter_swap(dtypes.begin(), own);
  }
  return dtypes;
}

CodecPtr integers_for(const Weights& weights, const Scheme& scheme, Naming naming) {
  naming.suffixes = {weights.packed ? "_packed" : "", "_scale"};
  if (weights.asymmetric) naming.suffixes.emplace_back("_zero_point");
  if (weights.packed) naming.suffixes.emplace_back("_shape");
  if (weights.reordered) naming.suffixes.emplace_back("_g_idx");
  return integer_codec(
      {weights.bits, weights.block, weights.asymmetric, weights.packed, weights.reordered,
       scale_dtypes(scheme.dtype), scheme.search, weights.compensated},
      std::move(naming));
}

// Of the scheme, only what a config does not state counts.
CodecPtr codec_for(const Weights& weights, const Scheme& scheme,
                   std::function<bool(std::string_view)> applies = {}) {
  Naming naming{std::string(kMethod), {"", "_scale"}, "", std::move(applies)};
  switch (weights.kind) {
    case Weights::Kind::kInteger:
      return integers_for(weights, scheme, std::move(naming));
    case Weights::Kind::kFp8:
      return fp8_codec({weights.block, scheme.e8m0, scale_dtypes(scheme.dtype), scheme.search,
                        weights.block == kWholeMatrix ? 1 : 2},
                       std::move(naming));
    case Weights::Kind::kMxfp8:
      return fp8_codec({weights.block, true, {DType::kU8}, scheme.search}, std::move(naming));
    case Weights::Kind::kNvfp4:
      naming.suffixes = {"_packed", "_scale", "_global_scale"};
      return nvfp4_codec({.divides = true, .search = scheme.search}, std::move(naming));
    case Weights::Kind::kMxfp4:
      break;
  }
  naming.suffixes = {"_packed", "_scale"};
  return mxfp4_codec(Mxfp4Form{.search = scheme.search}, std::move(naming));
}

// For one of codec_for()'s.
Weights weights_of(const Codec& codec) {
  if (const IntegerForm* form = integer_form(codec)) {
    return {Weights::Kind::kInteger, form->block,  form->bits,
            form->asymmetric,        form->packed, form->reordered};
  }
  if (const Fp8Form* form = fp8_form(codec)) {
    return {form->scales.front() == DType::kU8 ? Weights::Kind::kMxfp8 : Weights::Kind::kFp8,
            form->block};
  }
  return {nvfp4_form(codec) != nullptr ? Weights::Kind::kNvfp4 : Weights::Kind::kMxfp4,
          codec.planes[1].block};
}

Weights weights_for(const Scheme& scheme) {
  Weights weights =
      std::ranges::find(kUsual, scheme.name, [](const auto& usual) { return usual.first; })->second;
  const bool integer = weights.kind == Weights::Kind::kInteger;
  const bool blocks = scheme.name == "fp8-block";
  check_scheme_options(scheme, {.block = integer || blocks,
                                .asymmetric = integer,
                                .e8m0 = blocks,
                                .activations = scheme.name == "int8"});
  if (scheme.activations) {
    if (scheme.asymmetric ||
        scheme.block.value_or(IntegerForm::kChannel) != IntegerForm::kChannel) {
      fail("engines quantize int8's activations only with symmetric weights by channel");
    }
    return {.block = IntegerForm::kChannel, .bits = 8, .packed = false};
  }
  weights.block = scheme.block.value_or(weights.block);
  weights.asymmetric = scheme.asymmetric;
  if (integer && weights.block.rows != 1) {
    fail("{} has scales by group=N or by channel, and not by blocks of rows", scheme.name);
  }
  if (blocks && weights.block == Fp8Form::kChannel) fail("for a scale a row, name fp8-channel");
  if (blocks && scheme.e8m0 && weights.block == Fp8Form::kMicroBlock) {
    weights.kind = Weights::Kind::kMxfp8;
  }
  return weights;
}

// The inverse of weights_for(), if there is one.
std::optional<std::string> scheme_for(const Weights& weights) {
  const std::string name = codec_for(weights, {})->name;
  std::string scheme = fmt::format("{}:{}", name, kMethod);
  if (weights.kind == Weights::Kind::kInteger) {
    if (weights.block == kWholeMatrix) return std::nullopt;
    if (!weights.packed &&
        (weights.bits != 8 || weights.asymmetric || weights.block != IntegerForm::kChannel)) {
      return std::nullopt;
    }
    scheme += weights.block == IntegerForm::kChannel
                  ? ",channel"
                  : fmt::format(",group={}", weights.block.columns);
    if (weights.asymmetric) scheme += ",asymmetric";
    if (!weights.packed) scheme += ",activations";
  } else if (name == "fp8-block") {
    scheme += fmt::format(",block={}x{}", weights.block.rows, weights.block.columns);
  }
  return scheme;
}

// NVFP4's are dynamic only "local"ly, under a global scale that is stored.
bool needs_calibration(const Json& settings) {
  const auto is_static = [](const Json& holder, std::string_view key) {
    const Json* arguments = find_value(holder, key);
    if (arguments == nullptr) return false;
    const Json* dynamic = find_value(*arguments, "dynamic");
    return dynamic == nullptr || *dynamic != true;
  };
  return is_static(settings, "kv_cache_scheme") ||
         std::ranges::any_of(settings["config_groups"], [&](const Json& group) {
           return is_static(group, "input_activations") || is_static(group, "output_activations");
         });
}

bool has_part(const CodecUsage::Group& group, std::string_view part) {
  return std::ranges::any_of(group.modules, [&](const std::string& module) {
    return module.find(part) != std::string::npos;
  });
}

std::vector<std::string> modules_beside(const CodecUsage& usage, const CodecUsage::Group* except) {
  std::vector<std::string> modules;
  for (const CodecUsage::Group& group : usage.groups) {
    if (&group != except) modules.insert(modules.end(), group.modules.begin(), group.modules.end());
  }
  return modules;
}

std::vector<std::string> targets_of(const CodecUsage& usage, const CodecUsage::Group& group) {
  if (usage.groups.size() == 1 && !has_part(group, "embed")) return {"Linear"};
  std::vector<std::string> others = modules_beside(usage, &group);
  others.insert(others.end(), usage.plain_modules.begin(), usage.plain_modules.end());
  return module_patterns(group.modules, others);
}

class CompressedTensors final : public Dialect {
 public:
  CompressedTensors()
      : Dialect(std::string(kMethod),
                "compressed-tensors in INT4, INT8, FP8, MXFP8, MXFP4 or NVFP4, without sparsity or "
                "transforms") {}

  [[nodiscard]] std::vector<CodecPtr> usual() const override {
    std::vector<CodecPtr> all;
    all.reserve(kUsual.size());
    for (const auto& [encoding, weights] : kUsual) all.push_back(codec_for(weights, {}));
    return all;
  }

  [[nodiscard]] std::vector<CodecPtr> read(const Json& settings) const override {
    std::optional<Targets> found = Targets::read(settings);
    if (!found) return {};
    const auto targets = std::make_shared<const Targets>(std::move(*found));
    const std::vector<Weights>& all = targets->weights();
    std::vector<CodecPtr> declared;
    declared.reserve(all.size());
    for (size_t place = 0; place < all.size(); ++place) {
      declared.push_back(codec_for(all[place], {}, [targets, place](std::string_view tensor) {
        return targets->gives(tensor, place);
      }));
    }
    return declared;
  }

  [[nodiscard]] CodecPtr encoder(const Scheme& scheme, const Json& /*settings*/) const override {
    return codec_for(weights_for(scheme), scheme);
  }

  [[nodiscard]] Json write(const CodecUsage& usage) const override {
    std::vector<const CodecUsage::Group*> ordered;
    for (const CodecUsage::Group& group : usage.groups) {
      if (group.codec->dialect != name) return nullptr;
      ordered.push_back(&group);
    }
    // transformers decodes all experts as the first group that names any, shared ones too.
    std::stable_partition(ordered.begin(), ordered.end(),
                          [](const auto* group) { return has_part(*group, ".experts."); });
    Json groups = Json::object();
    Json format;
    for (const CodecUsage::Group* group : ordered) {
      Json written = write_group(weights_of(*group->codec));
      written["targets"] = targets_of(usage, *group);
      format = format.is_null() || format == written["format"] ? written["format"]
                                                               : Json("mixed-precision");
      const std::string key = fmt::format("group_{}", groups.size());
      groups[key] = std::move(written);
    }
    return {{"quant_method", name},
            {"quantization_status", "compressed"},
            {"format", format},
            {"config_groups", groups},
            {"ignore", module_patterns(usage.plain_modules, modules_beside(usage, nullptr))},
            {"kv_cache_scheme", nullptr}};
  }

  [[nodiscard]] Prescription prescribe(const Json& settings) const override {
    const Targets targets = Targets::read(settings).value_or(Targets());
    if (needs_calibration(settings)) return {.obstacle = std::string(Prescription::kCalibrated)};
    if (targets.weights().size() != 1) return {.obstacle = std::string(Prescription::kMixed)};
    const std::optional<std::string> scheme = scheme_for(targets.weights().front());
    if (!scheme) return {.obstacle = "--quant does not write its form of integers"};
    ModuleNames ignored;
    ignored.add(find_value(settings, "ignore"));
    const auto quantizes = [targets, ignored](auto spellings, auto /*around*/) {
      const auto is_target = [&](const std::string& module) {
        return targets.weights_of(module).has_value();
      };
      return !ignored.name(spellings) && std::ranges::any_of(spellings, is_target);
    };
    return {.scheme = *scheme, .quantizes = quantizes, .lists_all = true};
  }

  [[nodiscard]] bool is_calibration(std::string_view tensor) const override {
    constexpr std::array kOf = {"input_", "output_", "q_", "k_", "v_", "kv_"};
    constexpr std::array kWhat = {"scale", "zero_point", "global_scale"};
    const std::string_view last = tensor.substr(tensor.rfind('.') + 1);
    return std::ranges::any_of(kOf, [&](std::string_view of) {
      return last.starts_with(of) && std::ranges::count(kWhat, last.substr(of.size())) > 0;
    });
  }
};

}  // namespace
}  // namespace compressed

DialectPtr compressed_tensors_dialect() {
  return std::make_shared<compressed::CompressedTensors>();
}

}  // namespace reloom

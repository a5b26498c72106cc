// NVIDIA's Model Optimizer. A matrix keeps its name, beside a `_scale` and in NVFP4 a `_scale_2`.

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/json.h"
#include "codecs/dialect.h"
#include "codecs/dialects/modelopt_settings.h"
#include "codecs/dialects/module_names.h"
#include "codecs/fp8.h"
#include "codecs/mxfp4.h"
#include "codecs/nvfp4.h"

namespace reloom {
namespace {

constexpr std::string_view kDialect = "modelopt";
constexpr int64_t kUsualSide = 128;
constexpr int64_t kLargestSide = 1024;

// How weights are stored. Algorithms that differ only in their activations share one.
struct Storing {
  std::string_view codec;
  int64_t group = 0;  // A block's columns, if it has a limited number.
  bool operator==(const Storing&) const = default;
};

struct Algorithm {
  std::string_view name;
  Storing storing;
  bool calibrated = false;  // Engines need scales for its activations.
};

// Those with AWQ, SVD or SmoothQuant are not here: their matrices are the weights only together
// with a `pre_quant_scale` or a low-rank term.
constexpr std::array<Algorithm, 11> kAlgorithms = {{
    {"W4A16_NVFP4", {"nvfp4", 16}},
    {"NVFP4", {"nvfp4", 16}, true},
    {"W4A8_NVFP4_FP8", {"nvfp4", 16}, true},
    {"FP8", {"fp8-tensor"}, true},
    {"FP8_PER_CHANNEL_PER_TOKEN", {"fp8-channel"}},
    {"FP8_PB_WO", {"fp8-block", kUsualSide}},
    {"FP8_BLOCK_SCALES", {"fp8-block", kUsualSide}},
    {"MXFP8", {"mxfp8", 32}},
    {"W4A16_MXFP4", {"mxfp4", 32}},
    {"MXFP4", {"mxfp4", 32}},
    {"W4A8_MXFP4_FP8", {"mxfp4", 32}, true},
}};

// Of the whole model or of one layer. Empty if Reloom cannot decode it.
std::optional<Storing> read_recipe(const Json& recipe) {
  const auto* known = std::ranges::find(kAlgorithms, modelopt_algorithm(recipe), &Algorithm::name);
  if (known == kAlgorithms.end() || optional_value<bool>(recipe, "pre_quant_scale") == true ||
      optional_value<bool>(recipe, "has_zero_point") == true) {
    return std::nullopt;
  }
  const Storing usual = known->storing;
  const int64_t group = optional_value<int64_t>(recipe, "group_size").value_or(0);
  if (usual.group == 0 || group == 0 || group == usual.group) return usual;
  if (usual.codec != "fp8-block") return std::nullopt;
  if (group < 1 || group > kLargestSide) {
    fail("group_size is {}; a block's side must be from 1 to {}", group, kLargestSide);
  }
  return Storing{usual.codec, group};
}

CodecPtr make_codec(const Storing& storing, bool search, Naming naming) {
  if (storing.codec == "nvfp4") {
    naming.suffixes.emplace_back("_scale_2");
    return nvfp4_codec({.divides = false, .search = search}, std::move(naming));
  }
  if (storing.codec == "mxfp4") {
    return mxfp4_codec({.scales = {DType::kU8, DType::kF8E8M0}, .search = search},
                       std::move(naming));
  }
  Fp8Form form{.block = {storing.group, storing.group}, .search = search, .scale_axes = 4};
  if (storing.codec == "mxfp8") {
    form = {Fp8Form::kMicroBlock, true, {DType::kU8, DType::kF8E8M0}, search};
  } else if (storing.codec == "fp8-channel") {
    form = {.block = Fp8Form::kChannel, .search = search, .scale_axes = 1};
  } else if (storing.codec == "fp8-tensor") {
    form = {.block = kWholeMatrix, .search = search, .scale_axes = 0};
  }
  return fp8_codec(form, std::move(naming));
}

Naming usual_naming() { return {std::string(kDialect), {"", "_scale"}}; }

using Layers = std::map<std::string, Storing, std::less<>>;

// By the innermost module that is listed, since one entry may stand for all of a layer's experts.
// For a tensor in none, the planes' dtypes tell, or else it is an error.
bool may_hold(const Layers& layers, const Storing& storing, std::string_view tensor) {
  for (size_t end = tensor.size(); end != std::string_view::npos; end = tensor.rfind('.')) {
    tensor = tensor.substr(0, end);
    if (const auto found = layers.find(tensor); found != layers.end()) {
      return found->second == storing;
    }
  }
  return true;
}

void add_codecs(const Storing& storing, const std::shared_ptr<const Layers>& layers,
                std::vector<CodecPtr>& codecs) {
  Naming naming = usual_naming();
  if (layers) {
    naming.applies = [=](std::string_view tensor) { return may_hold(*layers, storing, tensor); };
  }
  codecs.push_back(make_codec(storing, true, naming));
  if (storing.codec != "fp8-block") return;
  // A model that was released in block FP8 keeps those planes where it is not quantized further.
  naming.suffixes.back() = "_scale_inv";
  codecs.push_back(fp8_codec({.block = {storing.group, storing.group}}, std::move(naming)));
}

std::vector<CodecPtr> read_mix(const Json& details) {
  const Json* listed = find_value(details, "quantized_layers");
  if (listed == nullptr || !listed->is_object()) {
    fail("quant_algo is MIXED_PRECISION, but no quantized_layers say what each module holds");
  }
  const auto layers = std::make_shared<Layers>();
  std::vector<Storing> used;
  for (const auto& layer : listed->items()) {
    const std::optional<Storing> storing = read_recipe(layer.value());
    if (!storing) return {};
    layers->emplace(layer.key(), *storing);
    if (std::ranges::count(used, *storing) == 0) used.push_back(*storing);
  }
  std::vector<CodecPtr> codecs;
  for (const Storing& storing : used) add_codecs(storing, layers, codecs);
  return codecs;
}

// One that engines serve without calibration. Null if there is none.
Json write_recipe(const Codec& codec) {
  const auto* algorithm = std::ranges::find_if(kAlgorithms, [&](const Algorithm& each) {
    return each.storing.codec == codec.name && !each.calibrated;
  });
  if (codec.dialect != kDialect || algorithm == kAlgorithms.end()) return nullptr;
  Json recipe = {{"quant_algo", algorithm->name}};
  if (algorithm->storing.group != 0) recipe["group_size"] = codec.block().columns;
  return recipe;
}

const Storing& usual_storing(std::string_view codec) {
  const auto codec_of = [](const Algorithm& each) { return each.storing.codec; };
  return std::ranges::find(kAlgorithms, codec, codec_of)->storing;
}

class ModelOptDialect final : public Dialect {
 public:
  ModelOptDialect()
      : Dialect(std::string(kDialect), "modelopt in NVFP4, FP8, MXFP4 or MXFP8, without AWQ") {}

  [[nodiscard]] std::vector<CodecPtr> usual() const override {
    std::vector<CodecPtr> all;
    for (const char* codec : {"nvfp4", "fp8-block", "fp8-channel", "fp8-tensor", "mxfp8"}) {
      all.push_back(make_codec(usual_storing(codec), true, usual_naming()));
    }
    return all;
  }

  [[nodiscard]] std::vector<CodecPtr> read(const Json& settings) const override {
    const Json file = modelopt_file(settings);
    if (file.is_null()) return {};
    const Json& details = file.at("quantization");
    if (const Json* excluded = find_value(details, "exclude_modules");
        excluded != nullptr && !excluded->is_array()) {
      fail("the modules that ModelOpt excludes are {}, not a list", json_brief(*excluded));
    }
    if (modelopt_algorithm(details) == "MIXED_PRECISION") return read_mix(details);
    std::vector<CodecPtr> codecs;
    if (const auto storing = read_recipe(details)) add_codecs(*storing, nullptr, codecs);
    return codecs;
  }

  [[nodiscard]] CodecPtr encoder(const Scheme& scheme, const Json& /*settings*/) const override {
    check_scheme_options(scheme, {});
    if (scheme.name == "fp8-tensor") {
      fail(
          "engines serve ModelOpt's fp8-tensor only with static scales for activations, which need "
          "calibration data that Reloom does not have; use fp8-channel:modelopt, or keep a "
          "release's scales with --like RELEASE");
    }
    return make_codec(usual_storing(scheme.name), scheme.search, usual_naming());
  }

  [[nodiscard]] Json write(const CodecUsage& usage) const override {
    const bool mixed = usage.groups.size() > 1;
    Json details = {{"quant_algo", "MIXED_PRECISION"}};
    for (const CodecUsage::Group& group : usage.groups) {
      const Json recipe = write_recipe(*group.codec);
      if (recipe.is_null()) return nullptr;
      if (!mixed) details = recipe;
      for (size_t index = 0; mixed && index < group.modules.size(); ++index) {
        details["quantized_layers"][group.modules[index]] = recipe;
      }
    }
    details["exclude_modules"] = usage.plain_modules;
    return modelopt_config(modelopt_file({{"quantization", std::move(details)}}));
  }

  [[nodiscard]] Prescription prescribe(const Json& settings) const override {
    const Json details = modelopt_file(settings).at("quantization");
    const auto* algorithm =
        std::ranges::find(kAlgorithms, modelopt_algorithm(details), &Algorithm::name);
    if (algorithm == kAlgorithms.end()) return {.obstacle = std::string(Prescription::kMixed)};
    if (algorithm->calibrated || find_value(details, "kv_cache_quant_algo") != nullptr) {
      return {.obstacle = std::string(Prescription::kCalibrated)};
    }
    if (algorithm->storing.codec == "mxfp4" || algorithm->name == "FP8_BLOCK_SCALES" ||
        read_recipe(details) != algorithm->storing) {
      return {.obstacle = fmt::format("--quant does not write this form of {}", algorithm->name)};
    }
    ModuleNames excluded;
    excluded.add(find_value(details, "exclude_modules"));
    return {.scheme = fmt::format("{}:{}", algorithm->storing.codec, kDialect),
            .quantizes = [excluded](
                             auto names,
                             auto around) { return !excluded.end(names) && !excluded.end(around); },
            .lists_all = true};
  }

  // The biases centre an affine KV cache. Without their modules, these could be weights' names.
  [[nodiscard]] bool is_calibration(std::string_view tensor) const override {
    constexpr std::array kEnds = {".input_scale",  "_proj_input_scale", "_proj.output_scale",
                                  "_proj.q_scale", "_proj.k_scale",     "_proj.v_scale",
                                  "attn.k_scale",  "attn.v_scale",      ".k_proj.k_bias",
                                  ".v_proj.v_bias"};
    return std::ranges::any_of(kEnds, [&](const char* end) { return tensor.ends_with(end); });
  }
};

}  // namespace

DialectPtr modelopt_dialect() { return std::make_shared<ModelOptDialect>(); }

}  // namespace reloom

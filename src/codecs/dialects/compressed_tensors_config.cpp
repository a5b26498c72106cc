#include "codecs/dialects/compressed_tensors_config.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "codecs/dialects/settings.h"

namespace reloom::compressed {
namespace {

using Kind = Weights::Kind;

constexpr int64_t kLongestGroup = int64_t{1} << 20;
constexpr Block kPerChannel = {1, Block::kAll};
constexpr std::string_view kExpressionMark = "re:";
constexpr std::string_view kPacked = "pack-quantized";
constexpr std::string_view kMixed = "mixed-precision";
constexpr std::string_view kExponents = "torch.uint8";

// Rotations at run time, bit masks and the like each have a "..._config". A sparsity that only
// describes dense weights changes nothing, but an engine drops values to make them 2:4.
bool changes_meaning(const std::string& key, const Json& value) {
  if (!key.ends_with("_config") || value.empty()) return false;
  if (key == "sparsity_config") {
    return word_of(value, "format") != "dense" ||
           !is_one_of(word_of(value, "sparsity_structure"), {"", "unstructured", "0:0"});
  }
  const Json* transforms = key == "transform_config" ? find_value(value, "config_groups") : nullptr;
  return transforms == nullptr || !transforms->empty() || value.size() > 1;
}

bool has_known_keys(const Json& object, Words keys) {
  return std::ranges::all_of(object.items(), [&](const auto& item) {
    return item.value().is_null() || is_one_of(item.key(), keys);
  });
}

int64_t checked_side(int64_t side, std::string_view key) {
  if (side < 1 || side > kLongestGroup) {
    fail("{} has the size {}, which must be from 1 to {}", key, side, kLongestGroup);
  }
  return side;
}

// [128, 128], or "128x128" in early releases.
Block read_block_structure(const Json& weights) {
  constexpr std::string_view kKey = "block_structure";
  const Json* sides = find_value(weights, kKey);
  if (sides == nullptr) fail_missing_key(kKey);
  if (sides->is_array() && sides->size() == 2) {
    return {checked_side(json_as<int64_t>(sides->front(), kKey), kKey),
            checked_side(json_as<int64_t>(sides->back(), kKey), kKey)};
  }
  const std::string text = sides->is_string() ? sides->get<std::string>() : "";
  const size_t by = std::min(text.find('x'), text.size());
  const auto rows = parse_count(text.substr(0, by));
  const auto columns = parse_count(text.substr(std::min(by + 1, text.size())));
  if (!rows || !columns) fail("{} is {}, not two numbers", kKey, json_brief(*sides));
  return {checked_side(*rows, kKey), checked_side(*columns, kKey)};
}

std::string strategy_of(const Json& weights) {
  const auto size = optional_value<int64_t>(weights, "group_size");
  if (!size) return word_of(weights, "strategy", "tensor");
  return word_of(weights, "strategy", *size == -1 ? "channel" : "group");
}

std::optional<Block> read_scale_block(const Json& weights, std::string_view strategy) {
  if (strategy == "tensor") return kWholeMatrix;
  if (strategy == "channel") return kPerChannel;
  if (strategy == "block") return read_block_structure(weights);
  if (strategy != "group" && strategy != "tensor_group") return std::nullopt;
  return Block{1, checked_side(required_value<int64_t>(weights, "group_size"), "group_size")};
}

bool has_int8_inputs(const Json& group) {
  const Json* inputs = find_value(group, "input_activations");
  return inputs != nullptr && word_of(*inputs, "type", "int") == "int" &&
         optional_value<int64_t>(*inputs, "num_bits").value_or(8) == 8;
}

// What a group's `weights` say, whatever their type.
struct Stated {
  const Json& group;
  std::string format;  // Empty: the library infers it.
  std::string strategy;
  Block block;
  int64_t bits;
  bool symmetric;
  std::string order;
  std::string scale_dtype;

  [[nodiscard]] bool has_format(Words formats) const {
    return format.empty() || is_one_of(format, formats);
  }
  [[nodiscard]] bool is_reordered() const { return order == "group" || order == "dynamic"; }
  [[nodiscard]] bool has_plain_scales() const {
    return strategy != "tensor_group" &&
           is_one_of(scale_dtype, {"", "torch.bfloat16", "torch.float16", "torch.float32"});
  }
};

std::optional<Weights> as_integers(const Stated& stated) {
  if ((stated.bits != 4 && stated.bits != 8) || stated.strategy == "block" ||
      !stated.has_plain_scales() ||
      !stated.has_format({kPacked, "int-quantized", "naive-quantized"})) {
    return std::nullopt;
  }
  const Json* inputs = find_value(stated.group, "input_activations");
  const bool inferred_bytes = (stated.bits == 8 && has_int8_inputs(stated.group)) ||
                              (inputs != nullptr && word_of(*inputs, "type") == "float");
  return Weights{.block = stated.block,
                 .bits = static_cast<int>(stated.bits),
                 .asymmetric = !stated.symmetric,
                 .packed = stated.format.empty() ? !inferred_bytes : stated.format == kPacked,
                 .reordered = stated.is_reordered() && stated.strategy == "group",
                 .compensated = !stated.order.empty()};
}

std::optional<Weights> as_floats(const Stated& stated) {
  if (!stated.symmetric || stated.is_reordered()) return std::nullopt;
  const bool micro = stated.strategy == "group" && stated.block.columns == 32;
  if (stated.bits == 4 && stated.strategy == "tensor_group" && stated.block.columns == 16 &&
      is_one_of(stated.scale_dtype, {"", "torch.float8_e4m3fn"}) &&
      stated.has_format({"nvfp4-pack-quantized"})) {
    return Weights{Kind::kNvfp4, stated.block};
  }
  if (stated.bits == 4 && micro && is_one_of(stated.scale_dtype, {"", kExponents}) &&
      stated.has_format({"mxfp4-pack-quantized"})) {
    return Weights{Kind::kMxfp4, stated.block};
  }
  if (stated.bits != 8) return std::nullopt;
  if (micro && stated.scale_dtype == kExponents && stated.has_format({"mxfp8-quantized"})) {
    return Weights{Kind::kMxfp8, stated.block};
  }
  if (stated.has_plain_scales() && stated.has_format({"float-quantized", "naive-quantized"})) {
    return Weights{Kind::kFp8, stated.block};
  }
  return std::nullopt;
}

std::optional<Weights> read_weights(const Json& group, const std::string& model_format) {
  const Json& weights = group["weights"];
  if (!weights.is_object()) fail("'weights' is {}, not an object", json_brief(weights));
  const Json* dynamic = find_value(weights, "dynamic");
  if ((dynamic != nullptr && *dynamic != false) ||
      !has_known_keys(
          group, {"targets", "weights", "input_activations", "output_activations", "format"}) ||
      !has_known_keys(weights, {"num_bits", "type", "symmetric", "group_size", "strategy",
                                "block_structure", "dynamic", "actorder", "scale_dtype", "zp_dtype",
                                "observer", "observer_kwargs"})) {
    return std::nullopt;
  }
  const std::string strategy = strategy_of(weights);
  const std::optional<Block> block = read_scale_block(weights, strategy);
  if (!block) return std::nullopt;
  std::string order;
  if (const Json* stated = find_value(weights, "actorder"); stated != nullptr && *stated != false) {
    order = *stated == true ? "group" : word_of(weights, "actorder");
  }
  const Stated stated{group,
                      word_of(group, "format", model_format == kMixed ? "" : model_format),
                      strategy,
                      *block,
                      optional_value<int64_t>(weights, "num_bits").value_or(8),
                      optional_value<bool>(weights, "symmetric").value_or(true),
                      order,
                      word_of(weights, "scale_dtype")};
  const std::string type = word_of(weights, "type", "int");
  if (type == "int") return as_integers(stated);
  return type == "float" ? as_floats(stated) : std::nullopt;
}

Json write_arguments(int bits, std::string_view type, const Block& block) {
  Json arguments = {{"num_bits", bits}, {"type", type}, {"symmetric", true}, {"dynamic", false}};
  if (block == kWholeMatrix) {
    arguments["strategy"] = "tensor";
  } else if (block == kPerChannel) {
    arguments["strategy"] = "channel";
  } else if (block.rows == 1) {
    arguments.update({{"strategy", "group"}, {"group_size", block.columns}});
  } else {
    arguments.update({{"strategy", "block"}, {"block_structure", {block.rows, block.columns}}});
  }
  return arguments;
}

// Scaled as they come, over as many columns as the weights are, which vLLM's experts require.
Json dynamic_inputs(std::string_view type, const Block& block) {
  Json inputs = write_arguments(8, type, block == kWholeMatrix ? block : Block{1, block.columns});
  if (block == kPerChannel) inputs["strategy"] = "token";
  inputs["dynamic"] = true;
  return inputs;
}

}  // namespace

std::optional<Targets> Targets::read(const Json& settings) {
  if (optional_value<std::string>(settings, "quant_method") != kMethod) return std::nullopt;
  const Json* groups = find_value(settings, "config_groups");
  // Early releases say "frozen" of compressed weights too, and scripts that write for vLLM say
  // nothing. Only their format tells.
  if (groups == nullptr ||
      !is_one_of(word_of(settings, "quantization_status"), {"compressed", "frozen", ""}) ||
      std::ranges::any_of(settings.items(), [](const auto& item) {
        return changes_meaning(item.key(), item.value());
      })) {
    return std::nullopt;
  }
  if (!groups->is_object()) fail("config_groups is {}, not an object", json_brief(*groups));
  const std::string format = word_of(settings, "format", "fakequant");
  Targets targets;
  for (const auto& item : groups->items()) {
    const Json& group = item.value();
    if (!group.is_object()) return std::nullopt;  // The name of a preset, which is never saved.
    if (find_value(group, "weights") == nullptr) continue;
    const bool known = in_context(fmt::format("config group '{}'", item.key()), [&] {
      const std::optional<Weights> weights = read_weights(group, format);
      if (weights) targets.add(group.value("targets", Json()), *weights);
      return weights.has_value();
    });
    if (!known) return std::nullopt;
  }
  return targets;
}

void Targets::add(const Json& targets, const Weights& weights) {
  if (!targets.is_array()) fail("'targets' is {}, not a list", json_brief(targets));
  const auto place = static_cast<size_t>(std::ranges::find(weights_, weights) - weights_.begin());
  if (place == weights_.size()) weights_.push_back(weights);
  for (const Json& entry : targets) {
    const auto target = json_as<std::string>(entry, "a target");
    if (target.starts_with(kExpressionMark)) {
      expressions_[target] = {
          python_expression(target.substr(kExpressionMark.size()), Matched::kStart), place};
    } else {
      names_[target] = place;
    }
  }
}

// As in the library, a name comes before the expressions, which are tried in the order of their
// text.
std::optional<size_t> Targets::by_name(const std::string& module) const {
  if (const auto found = names_.find(module); found != names_.end()) return found->second;
  for (const auto& [text, expression] : expressions_) {
    if (expression.first(module)) return expression.second;
  }
  return std::nullopt;
}

std::optional<size_t> Targets::weights_of(std::string_view module) const {
  if (const auto named = by_name(std::string(module))) return named;
  // Loaders hold a layer's experts in one module.
  constexpr std::string_view kExperts = ".experts.";
  if (const size_t at = module.find(kExperts); at != std::string_view::npos) {
    if (const auto named = by_name(std::string(module.substr(0, at + kExperts.size() - 1)))) {
      return named;
    }
  }
  const bool embeds = module.substr(module.rfind('.') + 1).find("embed") != std::string_view::npos;
  const auto by_class = names_.find(embeds ? "Embedding" : "Linear");
  return by_class == names_.end() ? std::nullopt : std::optional(by_class->second);
}

bool Targets::gives(std::string_view tensor, size_t place) const {
  // These may have the dtype of unpacked codes.
  if (tensor.ends_with("_zero_point") || tensor.ends_with("weight_scale")) return false;
  return weights_.size() == 1 ||
         weights_of(tensor.substr(0, tensor.rfind('.'))).value_or(place) == place;
}

Json write_group(const Weights& weights) {
  const bool narrow = weights.kind == Kind::kNvfp4 || weights.kind == Kind::kMxfp4;
  Json arguments = weights.kind == Kind::kInteger
                       ? write_arguments(weights.bits, "int", weights.block)
                       : write_arguments(narrow ? 4 : 8, "float", weights.block);
  Json inputs;
  std::string_view format;
  switch (weights.kind) {
    case Kind::kInteger:
      format = weights.packed ? kPacked : "int-quantized";
      arguments["symmetric"] = !weights.asymmetric;
      if (weights.reordered) arguments["actorder"] = "group";
      // vLLM has no kernel for unpacked integers alone.
      if (!weights.packed) inputs = dynamic_inputs("int", kPerChannel);
      break;
    case Kind::kFp8:
      format = "float-quantized";
      inputs = dynamic_inputs("float", weights.block);
      break;
    case Kind::kMxfp8:
      format = "mxfp8-quantized";
      inputs = dynamic_inputs("float", weights.block);
      inputs["scale_dtype"] = arguments["scale_dtype"] = kExponents;
      break;
    case Kind::kNvfp4:
      format = "nvfp4-pack-quantized";
      arguments.update({{"strategy", "tensor_group"}, {"scale_dtype", "torch.float8_e4m3fn"}});
      break;
    case Kind::kMxfp4:
      format = "mxfp4-pack-quantized";
      arguments["scale_dtype"] = kExponents;
      break;
  }
  return {{"format", format},
          {"weights", arguments},
          {"input_activations", inputs},
          {"output_activations", nullptr}};
}

}  // namespace reloom::compressed

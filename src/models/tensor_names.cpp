#include "models/tensor_names.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <span>

#include "base/json.h"
#include "base/text.h"

namespace reloom {
namespace {

constexpr auto kEmbeddings = std::to_array<std::string_view>(
    {"embed_tokens", "wte", "word_embeddings", "word_embedding", "embed_in", "embeddings", "embed",
     "shared", "tok_embeddings", "tokens_embed", "input_embedding", "transformer.w"});
constexpr auto kHeads = std::to_array<std::string_view>(
    {"lm_head", "lm_head.decoder", "predictions.decoder", "embed_out", "output_projection",
     "proj_out", "generator_lm_head", "lm_loss", "pred_layer.proj", "head"});

// Other types, such as StarCoder, give the same names to linear layers.
constexpr auto kConv1dTypes = std::to_array<std::string_view>(
    {"gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp_decoder"});
constexpr auto kConv1dNames =
    std::to_array<std::string_view>({"c_attn", "q_attn", "c_proj", "c_fc"});

bool has_conv1d_type(const Json& config) {
  const Json* type = find_value(config, "model_type");
  if (type == nullptr || !type->is_string()) return false;
  return std::ranges::count(kConv1dTypes, type->get<std::string>()) != 0 ||
         std::any_of(config.begin(), config.end(), has_conv1d_type);
}

// A "*" stands for any text.
bool matches_whole(std::string_view pattern, std::string_view text) {
  size_t star = std::string_view::npos;
  size_t resume = 0;
  size_t at = 0;
  for (size_t next = 0; next < text.size();) {
    if (at < pattern.size() && pattern[at] == '*') {
      star = at++;
      resume = next;
    } else if (at < pattern.size() && pattern[at] == text[next]) {
      ++at;
      ++next;
    } else if (star != std::string_view::npos) {
      at = star + 1;
      next = ++resume;
    } else {
      return false;
    }
  }
  return pattern.find_first_not_of('*', at) == std::string_view::npos;
}

bool is_weight_of(std::string_view name, std::span<const std::string_view> modules) {
  constexpr std::string_view kWeight = ".weight";
  if (!name.ends_with(kWeight) || split_at_layer(name)) return false;
  name.remove_suffix(kWeight.size());
  return std::ranges::any_of(modules, [&](std::string_view module) {
    return name == module ||
           (name.ends_with(module) && name[name.size() - module.size() - 1] == '.');
  });
}

}  // namespace

std::vector<std::string> name_parts(std::string_view name) {
  std::vector<std::string> parts;
  for (size_t begin = 0; begin <= name.size();) {
    const size_t end = std::min(name.find('.', begin), name.size());
    parts.emplace_back(name.substr(begin, end - begin));
    begin = end + 1;
  }
  return parts;
}

std::string_view parent_of(std::string_view name) {
  const size_t dot = name.rfind('.');
  return name.substr(0, dot == std::string_view::npos ? 0 : dot);
}

bool matches_parts(std::string_view pattern, std::string_view name) {
  return matches_whole(fmt::format("*.{}.*", pattern), fmt::format(".{}.", name));
}

std::string_view experts_module(std::string_view name) {
  constexpr std::string_view kExperts = ".experts.";
  const size_t at = name.find(kExperts);
  return name.substr(0, at == std::string_view::npos ? 0 : at + kExperts.size() - 1);
}

bool is_conv1d(const Json& config, std::string_view name) {
  const std::string_view module = parent_of(name);
  return std::ranges::count(kConv1dNames, module.substr(module.rfind('.') + 1)) != 0 &&
         has_conv1d_type(config);
}

std::span<const std::string_view> head_modules() { return kHeads; }

bool is_embedding_name(std::string_view name) { return is_weight_of(name, kEmbeddings); }

bool is_head_name(std::string_view name) { return is_weight_of(name, kHeads); }

std::optional<LayerName> split_at_layer(std::string_view name) {
  for (size_t begin = 0, end = 0; (end = name.find('.', begin)) != std::string_view::npos;
       begin = end + 1) {
    if (const auto number = parse_count(name.substr(begin, end - begin))) {
      return LayerName{name.substr(0, begin), *number, name.substr(end)};
    }
  }
  return std::nullopt;
}

std::string_view layer_of(std::string_view name) {
  const std::optional<LayerName> layer = split_at_layer(name);
  return name.substr(0, layer ? name.size() - layer->rest.size() : 0);
}

std::optional<bool> declares_tie(const Json& config) {
  std::optional<bool> tied;
  for (const Json* part : {&config, find_value(config, "text_config")}) {
    const Json* value = part == nullptr ? nullptr : find_value(*part, "tie_word_embeddings");
    if (value != nullptr && value->is_boolean()) tied = tied.value_or(false) || value->get<bool>();
  }
  return tied;
}

}  // namespace reloom

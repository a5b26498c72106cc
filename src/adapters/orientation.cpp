#include "adapters/orientation.h"

#include <algorithm>
#include <array>
#include <optional>
#include <set>
#include <string_view>

#include "base/json.h"

namespace reloom {
namespace {

// These hold the modules below as transformers' Conv1D, which is [in, out]. Others, such as
// StarCoder, give the same names to linear layers.
constexpr auto kConv1dTypes = std::to_array<std::string_view>(
    {"gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer"});
constexpr auto kConv1dNames =
    std::to_array<std::string_view>({"c_attn", "q_attn", "c_proj", "c_fc"});

bool has_conv1d_name(const LoraProduct& product) {
  const std::string_view module = product.module;
  return std::ranges::count(kConv1dNames, module.substr(module.rfind('.') + 1)) != 0;
}

bool is_plain_matrix(const LoraProduct& product) {
  return product.target.shape.size() == 2 && product.key == product.module;
}

// What the lengths of the factors allow, for those products that `is_like` takes, if they agree.
template <typename Test>
std::optional<bool> shown_by(std::span<const LoraProduct> all, const Test& is_like) {
  std::set<bool> shown;
  for (const LoraProduct& product : all) {
    const Dims& shape = product.target.shape;
    const Dims& a = product.factors.first->second.shape;
    if (!is_like(product) || a.size() != 2 || shape[shape.size() - 2] == shape.back()) continue;
    shown.insert(a[1] != shape[shape.size() - 2]);
  }
  return shown.size() == 1 ? std::optional(*shown.begin()) : std::nullopt;
}

std::optional<bool> orient_matrix(const LoraProduct& product, std::span<const LoraProduct> all,
                                  const AdapterSettings& settings, std::string_view type) {
  if (std::ranges::count(kConv1dTypes, type) != 0) return !has_conv1d_name(product);
  const auto any = [](const LoraProduct&) { return true; };
  const std::optional<bool> own = shown_by({&product, 1}, any);
  // PEFT sets fan_in_fan_out at each module that it wraps, and saves what the last one left.
  const bool last_is_conv1d = settings.fan_in_fan_out;
  if (!has_conv1d_name(product)) return last_is_conv1d ? own : true;
  if (own) return own;
  const auto is_like = [](const LoraProduct& other) {
    return is_plain_matrix(other) && has_conv1d_name(other);
  };
  if (const std::optional<bool> shown = shown_by(all, is_like)) return shown;
  return std::ranges::all_of(all, is_like) ? std::optional(!last_is_conv1d) : std::nullopt;
}

std::optional<bool> orient_stack(const LoraProduct& product, std::span<const LoraProduct> all,
                                 ExpertRule rule, std::string_view type) {
  if (product.target.shape[0] == 1) return true;  // PEFT takes a lone expert for a plain matrix.
  const bool is_released = rule != ExpertRule::kUnversioned && rule != ExpertRule::kUnknown;
  if (product.target.outputs_first && is_released) return rule == ExpertRule::kInputs;
  const auto is_stack = [&](const LoraProduct& other) {
    return other.module == product.module && other.target.shape.size() == 3;
  };
  if (const std::optional<bool> own = shown_by({&product, 1}, is_stack)) return own;
  // transformers turns these experts as it loads them, unless they are square.
  if (type.starts_with("qwen3_vl_moe")) return std::nullopt;
  if (const std::optional<bool> shown = shown_by(all, is_stack)) return shown;
  return rule == ExpertRule::kFirstAxis ? std::optional(false) : std::nullopt;
}

}  // namespace

bool a_runs_along_last_axis(const LoraProduct& product, std::span<const LoraProduct> all,
                            const AdapterSettings& settings, const Json& config) {
  const auto type = optional_value<std::string>(config, "model_type").value_or("");
  std::optional<bool> along_last = true;
  if (is_plain_matrix(product)) {
    along_last = orient_matrix(product, all, settings, type);
  } else if (product.target.shape.size() == 3) {
    along_last = orient_stack(product, all, settings.expert_rule, type);
  }
  if (along_last) return *along_last;
  fail(
      "{} is square, and nothing in the adapter or the model shows which way round its factors "
      "are. {}",
      product.key, kMergeWithPeft);
}

}  // namespace reloom

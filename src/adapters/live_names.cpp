#include "adapters/live_names.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "adapters/targets.h"
#include "base/text.h"
#include "layouts/carried.h"
#include "models/tensor_names.h"

namespace reloom {
namespace {

// What a task's class, or a multimodal one, calls the model within it.
constexpr auto kWrappers = std::to_array<std::string_view>(
    {"model", "language_model", "transformer", "backbone", "bert", "roberta"});

using Renaming = std::pair<std::string_view, std::string_view>;

// Saved, then live.
constexpr auto kRenamedParts =
    std::to_array<Renaming>({{"block_sparse_moe", "mlp"}, {"embed_out", "lm_head"}});

// Granite's: the live ending, then the saved one.
constexpr auto kRenamedEndings =
    std::to_array<Renaming>({{".experts.gate_up_proj", ".input_linear.weight"},
                             {".experts.down_proj", ".output_linear.weight"},
                             {".router.weight", ".router.layer.weight"}});

// A fused tensor, and its matrices in a saved expert.
struct Fusion {
  std::string_view name;
  std::string_view first;
  std::string_view second{};
};
constexpr auto kFusions = std::to_array<Fusion>({{"gate_up_proj", "gate_proj", "up_proj"},
                                                 {"gate_up_proj", "w1", "w3"},
                                                 {"up_proj", "up_proj"},
                                                 {"down_proj", "down_proj"},
                                                 {"down_proj", "w2"}});

}  // namespace

LiveNames::LiveNames(const Model& model) : model_(model) {
  for (size_t index = 0; const Parameter& parameter : model.parameters()) {
    by_plain_name_.emplace(plain(parameter.name), index++);
  }
}

std::string LiveNames::plain(const std::string& name) const {
  std::vector<std::string> kept;
  for (std::string& part : name_parts(name)) {
    // transformers 5 dropped the vision_model within a vision tower.
    const bool wraps = kept.empty()
                           ? part == model_.model_type() || std::ranges::count(kWrappers, part) != 0
                           : part == "vision_model";
    if (wraps) continue;
    const auto renamed = std::ranges::find(kRenamedParts, part, &Renaming::first);
    kept.push_back(renamed == kRenamedParts.end() ? std::move(part) : std::string(renamed->second));
  }
  return join(kept, ".");
}

std::optional<size_t> LiveNames::saved(const std::string& name) const {
  if (const std::optional<size_t> exact = model_.find(name)) return exact;
  const auto [first, last] = by_plain_name_.equal_range(plain(name));
  if (first == last) return std::nullopt;
  if (std::next(first) != last) {
    fail("{} may be the model's {} or its {}", name, model_[first->second].name,
         model_[std::next(first)->second].name);
  }
  return first->second;
}

std::vector<size_t> LiveNames::beside(const std::string& name) const {
  const std::string module = module_of(plain(name)) + ".";
  std::vector<size_t> found;
  for (auto entry = by_plain_name_.lower_bound(module);
       entry != by_plain_name_.end() && entry->first.starts_with(module); ++entry) {
    found.push_back(entry->second);
  }
  return found;
}

std::optional<LiveTensor> LiveNames::fuse(const std::string& name,
                                          std::span<const std::string_view> matrices) const {
  LiveTensor fused{{}, {name, {}, {}}, true, true};
  Dims each;
  for (int64_t expert = 0;; ++expert) {
    for (int64_t order = 0; const std::string_view matrix : matrices) {
      const auto index = saved(fmt::format("{}.{}.{}.weight", module_of(name), expert, matrix));
      if (!index && order == 0 && expert > 0) {
        fused.shape = fused.place.shape = {expert, std::ssize(matrices) * each[0], each[1]};
        return fused;
      }
      if (!index) return std::nullopt;
      const Parameter& parameter = model_[*index];
      if (each.empty()) each = parameter.shape;
      if (each.size() != 2 || parameter.shape != each) return std::nullopt;
      fused.place.pieces.push_back(
          {*index, parameter.whole(), {expert, order++ * each[0], 0}, {{{0}, {1}, {2}}}});
    }
  }
}

std::optional<LiveTensor> LiveNames::find_stack(const std::string& module) const {
  constexpr auto kStacks =
      std::to_array<Renaming>({{"w1", "gate_proj"}, {"w2", "down_proj"}, {"w3", "up_proj"}});
  const auto stack_of = [&](std::string_view matrix) {
    return fuse(module, std::span(&matrix, 1));
  };
  for (const auto& [own, usual] : kStacks) {
    if (!module.ends_with(fmt::format(".experts.{}", own))) continue;
    if (auto found = stack_of(usual)) return found;
    if (auto found = stack_of(own)) return found;
    // Experts with no gate.
    if (own == "w1") return stack_of("up_proj");
  }
  return std::nullopt;
}

std::optional<LiveTensor> LiveNames::find(const std::string& name) const {
  const auto whole = [&](size_t index, bool outputs_first) {
    return LiveTensor{model_[index].shape, carried_tensor(model_, index, name), outputs_first};
  };
  if (const std::optional<size_t> index = saved(name)) return whole(*index, false);
  for (const auto& [live, stored] : kRenamedEndings) {
    if (!name.ends_with(live)) continue;
    const auto index = saved(name.substr(0, name.size() - live.size()).append(stored));
    if (index) return whole(*index, true);
  }
  for (const auto& [ending, first, second] : kFusions) {
    if (!name.ends_with(fmt::format(".experts.{}", ending))) continue;
    const std::array matrices = {first, second};
    if (auto fused = fuse(name, std::span(matrices).first(second.empty() ? 1 : 2))) return fused;
  }
  return std::nullopt;
}

}  // namespace reloom

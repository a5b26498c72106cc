#include "open/carried_names.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "base/text.h"
#include "checkpoint/folder.h"
#include "layouts/hf.h"
#include "models/carried.h"
#include "models/tensor_names.h"
#include "open/carrying.h"
#include "open/heads.h"
#include "open/state_names.h"
#include "open/unquantized_names.h"

namespace reloom {
namespace {

// Names that a trainer's own model has, and no loader of Hugging Face folders.
void refuse_trainers_own_names(const Container& container) {
  for (const auto& [name, tensor] : container) {
    // torchtitan puts its own experts into transformers' models too.
    if (name != "tok_embeddings.weight" && !name.ends_with(".experts.gate_and_up_projs") &&
        !name.ends_with(".routed_experts.w13.weight") && !name.ends_with(".inner_experts.w1_EFD")) {
      continue;
    }
    fail(
        "its names, such as {}, are a trainer's own and not Hugging Face's, and only a family "
        "could translate them. Export it with that trainer",
        name);
  }
}

// Only a model of several parts has its head inside one. Otherwise a trainer's module is around it,
// and this is that module's prefix.
std::string outer_prefix(const Container& container, const NameSet& base, const Json& config) {
  if (container.contains(kHeadName) || has_nested_config(config)) return "";
  for (const auto& [name, tensor] : container) {
    if (name.ends_with(".lm_head.weight") && !base.contains(name)) {
      return name.substr(0, name.size() - kHeadName.size());
    }
  }
  return "";
}

void remove_outer_module(const std::string& prefix, const Json& config, Container& container,
                         Checkpoint& checkpoint) {
  // A model with code of its own may be built so.
  if (config.contains("auto_map") || !remove_prefix(container, prefix)) {
    fail(
        "it holds a model under the prefix '{}'{}. Save the model alone or, if these are its own "
        "names, give --config a folder that has its weights",
        prefix, all_start_with(container, prefix) ? "" : ", with other tensors beside it");
  }
  checkpoint.notes.push_back(
      printable(fmt::format("'{}' is removed from the start of each name", prefix)));
}

// Whether "model." is a trainer's module around the model. A part of one may have that name too.
bool has_extra_model_prefix(const Container& container, const Json& config) {
  constexpr std::string_view kDoubled = "model.model.";
  const auto next = container.lower_bound(kDoubled);
  const bool doubled = next != container.end() && next->first.starts_with(kDoubled);
  const bool has_head = container.contains("model.lm_head.weight") ||
                        (doubled && container.contains("model.score.weight"));
  if (has_nested_config(config)) return doubled && has_head;
  return has_head || all_start_with(container, kDoubled);
}

// As "q_proj.weight", which stays when a tower or a block is renamed.
std::string_view ending_of(std::string_view name) {
  const size_t dot = name.rfind('.');
  return dot == std::string_view::npos || dot == 0 ? name
                                                   : name.substr(name.rfind('.', dot - 1) + 1);
}

// Whether all the names but a score head's are in `base` once a prefix, which may be empty, is
// removed. Then it is.
bool fit_to_base(Container& container, const NameSet& base, bool tied) {
  const std::string first = container.begin()->first;
  size_t length = 0;
  for (int depth = 0; depth <= kMostPrefixes; ++depth) {
    const std::string prefix = first.substr(0, length);
    const auto fits = [&](const auto& entry) {
      const std::string_view name = std::string_view{entry.first}.substr(length);
      return base.contains(name) || is_head_tensor(name) || (tied && name == kHeadName);
    };
    if (!all_start_with(container, prefix)) return false;
    if (std::ranges::all_of(container, fits)) {
      remove_prefix(container, prefix);
      return true;
    }
    length = first.find('.', length) + 1;
    if (length == 0) return false;
  }
  return false;
}

// What stays of a name when a tower or a block is renamed.
std::string lasting_part(std::string_view name) {
  if (is_head_name(name)) return std::string(kHeadName);
  const auto layer = split_at_layer(name);
  return fmt::format("{} {}", layer ? layer->number : -1, ending_of(name));
}

// Those of `base` that no tensor stands for, under the same name or under another.
std::vector<std::string> names_lacking(const Container& container, const NameSet& base) {
  const auto is_experts = [](const std::string& name) {
    return name.find(".experts.") != std::string::npos;
  };
  const auto is_new_experts = [&](const auto& entry) {
    return is_experts(entry.first) && !base.contains(entry.first);
  };
  const bool fused =
      std::ranges::any_of(container, is_new_experts) && std::ranges::any_of(base, is_experts);
  std::multimap<std::string, std::string> left;
  for (const std::string& name : base) {
    if (container.contains(name) || (fused && is_experts(name))) continue;
    left.emplace(lasting_part(name), name);
  }
  bool renamed = false;
  bool has_embedding = false;
  bool has_score = false;
  std::set<int64_t> layers;
  for (const auto& [name, tensor] : container) {
    has_embedding |= is_embedding_name(name);
    if (const auto layer = split_at_layer(name)) layers.insert(layer->number);
    if (base.contains(name) || (fused && is_experts(name))) continue;
    if (is_head_tensor(name)) {
      has_score = true;  // It stands for the language head, and for nothing else.
      continue;
    }
    const auto twin = left.find(lasting_part(name));
    renamed |= twin == left.end() && !is_head_name(name);
    if (twin != left.end()) left.erase(twin);
  }
  // A tensor with a name of its own may stand for any, but for no whole layer or embedding.
  std::vector<std::string> lacking;
  for (const auto& [part, name] : left) {
    if (has_score && (is_head_name(name) || name.starts_with("lm_head."))) continue;
    const auto layer = split_at_layer(name);
    if (!renamed || (!has_embedding && is_embedding_name(name)) ||
        (layer && layer->list.ends_with("layers.") && !layers.contains(layer->number))) {
      lacking.push_back(name);
    }
  }
  std::ranges::sort(lacking);
  return lacking;
}

// As when a trainer saves only what it trained.
void refuse_part(const Container& container, const NameSet& base, const Json& config,
                 const fs::path& folder) {
  std::vector<std::string> missing = names_lacking(container, base);
  std::erase_if(missing, [&](const std::string& name) { return may_be_absent(name, config); });
  if (missing.empty()) return;
  fail(
      "it lacks {}, which the model in {} has. Save the whole model or, if it needs none of those, "
      "give --config that folder's {} alone",
      list_some(missing), folder.string(), kConfigFile);
}

// transformers' names in memory differ from its saved ones in a few modules, and another stack's
// in most.
void judge_other_names(const Container& container, const NameSet& base, const fs::path& folder,
                       Checkpoint& checkpoint) {
  std::set<std::string_view> endings;
  for (const std::string& name : base) endings.insert(ending_of(name));
  std::vector<std::string> others;
  std::vector<std::string> unlike;
  for (const auto& [name, tensor] : container) {
    if (!base.contains(name)) others.push_back(name);
    if (!endings.contains(ending_of(name))) unlike.push_back(name);
  }
  // transformers renames nearly all of a few releases' tensors, but to its usual names.
  const bool usual = std::ranges::any_of(
      container, [](const auto& entry) { return entry.first.ends_with(".embed_tokens.weight"); });
  if (!usual && 4 * unlike.size() > 3 * container.size()) {
    fail(
        "its names, such as {}, are not like those of the model in {}. Export it with its trainer "
        "or, if transformers loads these, give --config that folder's {} alone",
        unlike.back(), folder.string(), kConfigFile);
  }
  checkpoint.notes.push_back(printable(fmt::format(
      "warning: the names stay as they were in memory, and {} lacks {}. transformers 5 loads its "
      "own models under those, but an engine may not",
      folder.string(), list_some(others))));
}

}  // namespace

bool may_be_absent(std::string_view name, const Json& config) {
  constexpr std::string_view kLayer = "layers.";
  const std::string_view rest = name.substr(std::min(name.find(kLayer), name.size()));
  const auto layer = numbered(rest.substr(0, rest.find('.', kLayer.size())), kLayer);
  const Json* layers = find_value(text_config(config), "num_hidden_layers");
  return name.find("mtp") != std::string_view::npos ||
         (layer && layers != nullptr && layers->is_number() && *layers <= *layer) ||
         name.ends_with("inv_freq") || name.ends_with("scale_inv") ||
         name.ends_with(".weight_scale") || name.ends_with(".input_scale") ||
         name.ends_with("position_ids") || name.ends_with(".masked_bias") ||
         name.ends_with(".attn.bias") || name.ends_with(".attention.bias") ||
         (name == kHeadName && ties_head(config));
}

void clean_carried_names(Container& container, const Json& config, Checkpoint& checkpoint) {
  remove_wrappers(container, checkpoint);
  refuse_unfinished_weights(container, config);
  // A model with code of its own may be built so, and may load its tables.
  if (config.contains("auto_map")) return;
  if (has_extra_model_prefix(container, config) && remove_prefix(container, "model.")) {
    checkpoint.notes.emplace_back("'model.' is removed from the start of each name");
  }
  const auto tables =
      std::erase_if(container, [](const auto& entry) { return is_rotary_table(entry.first); });
  if (tables > 0)
    checkpoint.set_aside[std::string(kRotaryTablesRule)] = static_cast<int64_t>(tables);
}

void check_trainers_names(Container& container, const Json& config, const Supplied& supplied,
                          Checkpoint& checkpoint) {
  // Transformer Engine's record of scaling, which no loader takes.
  const auto extra = std::erase_if(
      container, [](const auto& entry) { return entry.first.ends_with("._extra_state"); });
  if (extra > 0) checkpoint.set_aside["extra state"] = static_cast<int64_t>(extra);
  refuse_trainers_own_names(container);
  if (container.empty()) return;
  std::vector<std::string> names;
  if (supplied.base) names = supplied.tensor_names();
  NameSet base(names.begin(), names.end());
  // A save that is not quantized has one tensor for all the planes of a base that is.
  if (supplied.config && !holds_codes(container)) {
    base = unquantized_names(std::move(base), supplied.config->values);
  }
  const bool fits = fit_to_base(container, base, ties_head(config));
  if (const std::string prefix = outer_prefix(container, base, config); !prefix.empty()) {
    remove_outer_module(prefix, config, container, checkpoint);
  }
  if (base.empty()) return;
  if (!fits) judge_other_names(container, base, supplied.folder, checkpoint);
  // A comparison must see what is missing.
  if (!supplied.tolerant) refuse_part(container, base, config, supplied.folder);
}

}  // namespace reloom

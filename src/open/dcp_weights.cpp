#include "open/dcp_weights.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <utility>

#include "base/text.h"
#include "containers/dcp.h"
#include "layouts/hf.h"
#include "layouts/shard.h"
#include "layouts/torchtitan.h"
#include "models/tensor_names.h"
#include "open/carried_names.h"
#include "open/heads.h"

namespace reloom {
namespace {

[[noreturn]] void fail_several(const fs::path& folder, std::span<const std::string> prefixes) {
  fail("{} holds several models, under the prefixes '{}'; save the one you want alone",
       folder.string(), join(prefixes, "', '"));
}

// `rename` gives nothing for a key that is not the model's.
Container read_renamed(const fs::path& folder,
                       const std::function<std::optional<std::string>(std::string_view)>& rename,
                       Checkpoint& checkpoint) {
  DcpCheckpoint dcp =
      read_dcp(folder, [&](std::string_view key) { return rename(key).has_value(); });
  if (const auto count = std::ssize(dcp.unwanted) + std::ssize(dcp.objects); count > 0) {
    checkpoint.set_aside["trainer state"] = count;
  }
  Container container;
  for (auto& [key, tensor] : dcp.tensors) {
    const std::string name = rename(key).value_or("");
    if (!container.emplace(name, std::move(tensor)).second) {
      fail("{} holds the tensor {} under two names", folder.string(), name);
    }
  }
  return container;
}

// `names` has the model's keys, each with its name.
Container read_named(const fs::path& folder,
                     const std::map<std::string, std::string, std::less<>>& names,
                     Checkpoint& checkpoint) {
  const auto rename = [&](std::string_view key) {
    const auto found = names.find(key);
    return found == names.end() ? std::nullopt : std::optional(found->second);
  };
  return read_renamed(folder, rename, checkpoint);
}

// What a trainer put in front of the model's names, such as "app.model.". Empty if no key is the
// model's.
std::optional<std::string> model_prefix(const fs::path& folder, std::span<const DcpKey> keys,
                                        const Model& model) {
  std::vector<std::string> landmarks = hf_spellings(model, model.index("final_norm"));
  // One spelling may end with another.
  std::ranges::sort(landmarks, std::greater{}, [](const std::string& name) { return name.size(); });
  for (const std::string& landmark : landmarks) {
    const bool is_bare = std::ranges::count(landmark, '.') == 1;
    std::vector<std::string> prefixes;
    for (const DcpKey& key : keys) {
      const std::string name = unwrapped_name(key.outer + key.name);
      // A layer may have a norm of that name too.
      if (is_bare && split_at_layer(name)) continue;
      if (name == landmark || name.ends_with("." + landmark)) {
        prefixes.push_back(name.substr(0, name.size() - landmark.size()));
      }
    }
    std::ranges::sort(prefixes);
    if (prefixes.size() > 1) fail_several(folder, prefixes);
    if (!prefixes.empty()) return prefixes.front();
  }
  return std::nullopt;
}

bool is_trainer_state(std::string_view name, std::string_view prefix) {
  if (!prefix.empty()) return !name.starts_with(prefix);
  // Beside bare names, anything else might be a head of the model.
  return name.starts_with("optim") || name.starts_with("rng") || name == "step";
}

bool names_optimizer(std::string_view part) {
  const std::string_view word = part.substr(0, part.find('_'));
  return word == "opt" || word == "optim" || word == "optimizer" || word == "optimizers";
}

// By the dicts around it or, where a trainer joined the keys itself, by its name's ends.
bool is_optimizers(const DcpKey& key) {
  for (std::string_view rest = key.outer; !rest.empty();) {
    const std::string_view part = rest.substr(0, rest.find('.'));
    if (names_optimizer(part)) return true;
    rest.remove_prefix(std::min(part.size() + 1, rest.size()));
  }
  const std::string_view name = key.name;
  const std::string_view leaf = name.substr(name.rfind('.') + 1);
  // "opt_proj.weight" is a module's.
  const bool is_modules = name.starts_with("opt_") && !name.starts_with("opt_state");
  return (!is_modules && names_optimizer(name.substr(0, name.find('.')))) || leaf == "exp_avg" ||
         leaf == "exp_avg_sq" || leaf == "max_exp_avg_sq" || leaf == "momentum_buffer" ||
         name.ends_with(".weight.step") || name.ends_with(".bias.step");
}

// The weights that share a state dict with the model and lack its prefix, such as a head of no
// known name. They are no trainer's state. Gives each one's name by its key.
std::map<std::string, std::string, std::less<>> weights_beside(std::span<const DcpKey> keys,
                                                               std::string_view prefix) {
  const auto is_inside = [&](const DcpKey& key) {
    return unwrapped_name(key.outer + key.name).starts_with(prefix);
  };
  const auto inner = std::ranges::find_if(keys, is_inside);
  std::map<std::string, std::string, std::less<>> names;
  for (const DcpKey& key : keys) {
    const bool is_weight = key.name.ends_with(".weight") || key.name.ends_with(".bias");
    if (is_weight && key.outer == inner->outer && !is_optimizers(key) && !is_inside(key)) {
      names[key.outer + key.name] = key.name;
    }
  }
  return names;
}

// Beside a model's own names, at the top.
bool is_counter_or_seed(std::string_view name) {
  return name.find('.') == std::string_view::npos &&
         (name == "step" || name == "global_step" || name == "epoch" || name == "iteration" ||
          name.find("rng") != std::string_view::npos);
}

// A module's state dict has names such as "norm.weight", and a scheduler's or a loader's has none.
std::string models_dict(const fs::path& folder, std::span<const DcpKey> keys) {
  std::set<std::string> dicts;
  for (const DcpKey& key : keys) {
    if (key.name.find('.') != std::string::npos || key.name == "weight") dicts.insert(key.outer);
  }
  if (dicts.empty()) {
    fail("{} holds no state dict of a model{}", folder.string(),
         keys.empty() ? "" : ", only tensors such as " + keys[0].outer + keys[0].name);
  }
  if (dicts.size() > 1) fail_several(folder, std::vector(dicts.begin(), dicts.end()));
  return *dicts.begin();
}

// What a module around the model, or a trainer that joined keys itself, put in front of its head
// and of all else.
std::string wrappers_prefix(const fs::path& folder, std::span<const DcpKey> keys) {
  std::vector<std::string> prefixes;
  for (const DcpKey& key : keys) {
    if (key.name == kHeadName) return "";
    if (key.name.ends_with(fmt::format(".{}", kHeadName))) {
      prefixes.push_back(key.name.substr(0, key.name.size() - kHeadName.size()));
    }
  }
  // A model may have two heads, but not two parts with all names the same.
  const auto names_under = [&](const std::string& prefix) {
    std::set<std::string> names;
    for (const DcpKey& key : keys) {
      if (key.name.starts_with(prefix)) names.insert(key.name.substr(prefix.size()));
    }
    return names;
  };
  std::ranges::sort(prefixes);
  if (prefixes.size() > 1) {
    const std::set<std::string> first = names_under(prefixes[0]);
    if (first.size() > 1 && first == names_under(prefixes[1])) fail_several(folder, prefixes);
  }
  // PEFT's is no mere prefix.
  if (prefixes.size() != 1 || prefixes[0].ends_with("base_model.model.")) return "";
  const std::string& prefix = prefixes[0];
  const auto inside = [&](const DcpKey& key) { return key.name.starts_with(prefix); };
  // An omni model without its talker has nothing beside its thinker.
  if (std::ranges::all_of(keys, inside)) return prefix.substr(0, prefix.find("thinker."));
  // Such as "language_model." is the model's own, with a vision tower beside it.
  if (prefix == "model." || prefix.ends_with(".model.")) {
    fail("{} holds a model under the prefix '{}', and {} beside it; save the model alone",
         folder.string(), prefix, std::ranges::find_if_not(keys, inside)->name);
  }
  return "";
}

// torchtitan saves the model's names beside the dicts of its other state, and until release 0.1.0
// in a dict of their own.
std::optional<Container> read_if_torchtitans(const fs::path& folder, std::span<const DcpKey> keys,
                                             Checkpoint& checkpoint) {
  constexpr std::array<std::string_view, 5> kStates = {"optimizer.", "lr_scheduler.", "ema.",
                                                       "train_state.", "dataloader."};
  for (const std::string_view prefix : {"", "model."}) {
    std::map<std::string, std::string, std::less<>> names;
    std::set<std::string, std::less<>> unwrapped;
    for (const DcpKey& key : keys) {
      const std::string whole = key.outer + key.name;
      const auto holds = [&](std::string_view state) { return whole.starts_with(state); };
      if (!holds(prefix) || key.outer.size() > prefix.size()) continue;
      if (std::ranges::any_of(kStates, holds)) continue;
      unwrapped.insert(unwrapped_name(names[whole] = whole.substr(prefix.size())));
    }
    if (!has_torchtitan_names([&](std::string_view name) { return unwrapped.contains(name); })) {
      continue;
    }
    if (std::ranges::any_of(keys,
                            [](const DcpKey& key) { return key.outer.starts_with("ema."); })) {
      checkpoint.left_behind.emplace_back("the moving average of the weights");
    }
    return read_named(folder, names, checkpoint);
  }
  return std::nullopt;
}

bool is_megatrons(const DcpKey& key) {
  const std::string name = key.outer + key.name;
  return name.ends_with("embedding.word_embeddings.weight") ||
         (name.find("decoder.layers.") != std::string::npos &&
          (name.ends_with(".linear_qkv.weight") || name.ends_with(".linear_proj.weight")));
}

}  // namespace

std::optional<Container> read_dcp_of_family(const fs::path& folder, const Model& model,
                                            Checkpoint& checkpoint) {
  const std::vector<DcpKey> keys = list_dcp_tensors(folder);
  if (std::ranges::any_of(keys, is_megatrons)) return std::nullopt;
  if (auto container = read_if_torchtitans(folder, keys, checkpoint)) return container;
  const auto prefix = model_prefix(folder, keys, model);
  if (!prefix) return std::nullopt;
  // A value head lies beside the model, in the module that holds both.
  const std::string outer = prefix->substr(0, prefix->rfind('.', prefix->size() - 2) + 1);
  const auto beside = weights_beside(keys, *prefix);
  const auto rename = [&](std::string_view key) -> std::optional<std::string> {
    const std::string name = unwrapped_name(key);
    if (name.starts_with(outer) && is_head_tensor(name.substr(outer.size())))
      return name.substr(outer.size());
    if (const auto found = beside.find(key); found != beside.end()) return found->second;
    if (is_trainer_state(name, *prefix)) return std::nullopt;
    return name.substr(prefix->size());
  };
  return read_renamed(folder, rename, checkpoint);
}

Container read_dcp_of_carried(const fs::path& folder, Checkpoint& checkpoint) {
  std::vector<DcpKey> keys = list_dcp_tensors(folder);
  if (auto container = read_if_torchtitans(folder, keys, checkpoint)) return std::move(*container);
  std::erase_if(keys, is_optimizers);
  const std::string outer = models_dict(folder, keys);
  std::erase_if(keys, [&](const DcpKey& key) {
    return key.outer != outer || (outer.empty() && is_counter_or_seed(key.name));
  });
  const std::string prefix = wrappers_prefix(folder, keys);
  std::map<std::string, std::string, std::less<>> names;
  for (const DcpKey& key : keys) names[outer + key.name] = key.name.substr(prefix.size());
  return read_named(folder, names, checkpoint);
}

bool has_megatron_keys(const fs::path& folder) {
  return std::ranges::any_of(list_dcp_tensors(folder), is_megatrons);
}

bool has_megatron_modules(const fs::path& folder) {
  return std::ranges::any_of(list_dcp_tensors(folder), [](const DcpKey& key) {
    const std::string name = key.outer + key.name;
    return (name.starts_with("model.") || name.starts_with("model0.")) && is_megatrons(key);
  });
}

}  // namespace reloom

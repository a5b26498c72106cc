#include "open/state_names.h"

#include <algorithm>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/json.h"
#include "base/text.h"
#include "layouts/hf.h"
#include "layouts/shard.h"
#include "models/carried.h"
#include "models/tensor_names.h"

namespace reloom {
namespace {

constexpr std::string_view kWrappersNote =
    "what wrappers add to names, such as _orig_mod, is removed";

// True if any name changed.
template <typename Rename>
bool rename_all(Container& container, Rename rename) {
  std::vector<std::pair<std::string, Container::node_type>> renamed;
  for (auto entry = container.begin(); entry != container.end();) {
    std::string name = rename(entry->first);
    const auto own = entry++;
    if (name != own->first) renamed.emplace_back(std::move(name), container.extract(own));
  }
  for (auto& [name, node] : renamed) {
    std::swap(name, node.key());
    if (const auto result = container.insert(std::move(node)); !result.inserted) {
      fail("it holds the tensor {} under two names, one of them {}", result.position->first, name);
    }
  }
  return !renamed.empty();
}

std::string_view first_part(std::string_view name) { return name.substr(0, name.find('.')); }

// Such as a trainer's module around the model. What lies beside that keeps its name.
bool remove_outer_prefix(const std::string& landmark, Container& container,
                         Checkpoint& checkpoint) {
  const std::string ending = "." + landmark;
  // A layer or a tower may have a norm of that name too.
  const bool is_bare = std::ranges::count(landmark, '.') == 1;
  std::vector<std::string> prefixes;
  for (const auto& [name, tensor] : container) {
    if (name.ends_with(ending) && !(is_bare && split_at_layer(name))) {
      prefixes.push_back(name.substr(0, name.size() - landmark.size()));
    }
  }
  if (prefixes.empty()) return false;
  if (prefixes.size() > 1) {
    fail("it holds several models, under the prefixes '{}'; save the one you want alone",
         join(prefixes, "', '"));
  }
  const std::string& prefix = prefixes.front();
  rename_all(container, [&](const std::string& name) {
    return name.starts_with(prefix) ? name.substr(prefix.size()) : name;
  });
  checkpoint.notes.push_back(
      printable(fmt::format("'{}' is removed from the start of the names", prefix)));
  return true;
}

// As AutoModel saves the model inside the one that has the head.
bool add_inner_prefix(const Model& model, const std::string& landmark, Container& container,
                      Checkpoint& checkpoint) {
  const std::string prefix = fmt::format("{}.", first_part(landmark));
  if (!container.contains(landmark.substr(prefix.size()))) return false;
  std::set<std::string, std::less<>> inner;
  for (size_t index = 0; index < model.parameters().size(); ++index) {
    for (const std::string& name : hf_spellings(model, index)) {
      if (name.starts_with(prefix)) inner.emplace(first_part(name.substr(prefix.size())));
    }
  }
  inner.emplace("rotary_emb");
  rename_all(container, [&](const std::string& name) {
    return inner.contains(first_part(name)) ? prefix + name : name;
  });
  if (!model.is_tied() && all_start_with(container, prefix)) {
    fail(
        "it was saved without its head, as AutoModel does, and its embedding is not tied to one. "
        "Save the whole model, or pass --carry to move it as it is");
  }
  checkpoint.notes.push_back(fmt::format("'{}' is put before the names that lack it", prefix));
  return true;
}

void fit_prefix(const Model& model, Container& container, Checkpoint& checkpoint) {
  std::vector<std::string> landmarks = hf_spellings(model, model.index("final_norm"));
  const auto is_there = [&](const std::string& name) { return container.contains(name); };
  if (std::ranges::any_of(landmarks, is_there)) return;
  // One spelling may end with another.
  std::ranges::stable_sort(landmarks, std::greater{},
                           [](const std::string& name) { return name.size(); });
  for (const std::string& landmark : landmarks) {
    if (remove_outer_prefix(landmark, container, checkpoint)) return;
  }
  for (const std::string& landmark : landmarks) {
    if (add_inner_prefix(model, landmark, container, checkpoint)) return;
  }
}

}  // namespace

bool all_start_with(const Container& container, std::string_view prefix) {
  return !container.empty() && container.begin()->first.starts_with(prefix) &&
         container.rbegin()->first.starts_with(prefix);
}

bool remove_prefix(Container& container, std::string_view prefix) {
  return all_start_with(container, prefix) &&
         rename_all(container, [&](const std::string& name) { return name.substr(prefix.size()); });
}

void remove_wrappers(Container& container, Checkpoint& checkpoint) {
  bool changed = rename_all(container, [](const std::string& wrapped) {
    std::string name = "." + wrapped;
    for (const std::string_view part :
         {"._orig_mod.", "._checkpoint_wrapped_module.", "._fsdp_wrapped_module."}) {
      for (size_t at = name.find(part); at != std::string::npos; at = name.find(part, at)) {
        name.erase(at, part.size() - 1);
      }
    }
    return name.substr(1);
  });
  // Further in, this may be a name of the model's own.
  for (int depth = 0; depth < kMostPrefixes && remove_prefix(container, "module."); ++depth) {
    changed = true;
  }
  if (changed) checkpoint.notes.emplace_back(kWrappersNote);
  if (all_start_with(container, "base_model.model.")) {
    fail(
        "its names, such as {}, are those of a model inside PEFT's wrapper, and nothing here "
        "states "
        "its LoRA's alpha. Save the adapter with save_pretrained and give it with --lora, or merge "
        "it first",
        container.begin()->first);
  }
}

void refuse_unfinished_weights(const Container& container, const Json& config) {
  // A model with code of its own may keep adapters apart, under names of its own.
  const std::string_view factor = config.contains("auto_map") ? ".lora_A.default." : ".lora_A.";
  const bool has_vocabulary = text_config(config).contains("vocab_size");
  for (const auto& [name, tensor] : container) {
    if (name.find(factor) != std::string::npos) {
      fail(
          "it holds a LoRA that is not merged, such as {}, and no loader applies that. Save the "
          "adapter with save_pretrained and give it with --lora, or merge it first",
          name);
    }
    // Small tensors stay gathered, and so may the embedding.
    const bool hollow = tensor.shape == Dims{0} && name.ends_with(".weight");
    if (has_vocabulary && (hollow || (tensor.shape.size() == 1 && is_embedding_name(name)))) {
      fail(
          "{} has the shape {}, so it is ZeRO-3's placeholder or one rank's flat piece. Save the "
          "model with its weights gathered",
          name, to_string(tensor.shape));
    }
  }
}

void fit_names(const Settings& settings, const StatedSettings& config, Container& container,
               Checkpoint& checkpoint) {
  const Model model = in_context(config.origin, [&] { return Model(settings); });
  in_context(checkpoint.path.string(), [&] {
    remove_wrappers(container, checkpoint);
    // No family has a module of this name, at any depth.
    const bool changed = rename_all(container, [](const std::string& name) {
      return name.find("module.") == std::string::npos ? name : unwrapped_name(name);
    });
    if (changed && std::ranges::count(checkpoint.notes, kWrappersNote) == 0) {
      checkpoint.notes.emplace_back(kWrappersNote);
    }
    refuse_unfinished_weights(container, config.values);
    fit_prefix(model, container, checkpoint);
  });
}

}  // namespace reloom

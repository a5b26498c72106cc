#include "open/carrying.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/text.h"
#include "checkpoint/file_kinds.h"
#include "checkpoint/folder.h"
#include "layouts/carried.h"
#include "models/carried.h"
#include "models/family.h"
#include "models/quantization.h"

namespace reloom {
namespace {

bool all_start_with(const Container& container, std::string_view prefix) {
  return !container.empty() && container.begin()->first.starts_with(prefix) &&
         container.rbegin()->first.starts_with(prefix);
}

// Unlike the other wrappers' parts, "module" may be a name of the model's own, so it goes only
// from the front of all names.
void remove_wrappers(Container& container, Checkpoint& checkpoint) {
  const auto rename_all = [&](const auto& rename) {
    Container renamed;
    bool changed = false;
    while (!container.empty()) {
      auto node = container.extract(container.begin());
      std::string name = rename(node.key());
      changed |= name != node.key();
      node.key() = std::move(name);
      if (const auto result = renamed.insert(std::move(node)); !result.inserted) {
        fail("it holds the tensor {} under two names", result.position->first);
      }
    }
    container = std::move(renamed);
    return changed;
  };
  bool changed = rename_all([](std::string name) {
    name.insert(0, ".");
    for (const std::string_view part :
         {"._orig_mod.", "._checkpoint_wrapped_module.", "._fsdp_wrapped_module."}) {
      for (size_t at = name.find(part); at != std::string::npos; at = name.find(part, at)) {
        name.erase(at, part.size() - 1);
      }
    }
    return name.substr(1);
  });
  constexpr std::string_view kDdp = "module.";
  // Each costs a pass, and no trainer nests more.
  for (int depth = 0; depth < 4 && all_start_with(container, kDdp); ++depth) {
    changed = rename_all([&](const std::string& name) { return name.substr(kDdp.size()); });
  }
  if (changed) {
    checkpoint.notes.emplace_back(
        "the parts that wrappers add to names, such as _orig_mod, are removed");
  }
}

// A state dict has a tied head under both names, and save_pretrained writes only the embedding's.
std::optional<std::string> original_of_head(const Json& config, const Container& container) {
  const auto head = container.find(kHeadName);
  if (!ties_head(config) || head == container.end()) return std::nullopt;
  std::vector<std::string> candidates;
  for (const auto& [name, tensor] : container) {
    if (is_embedding_name(name) && tensor.shape == head->second.shape &&
        tensor.dtype == head->second.dtype) {
      candidates.push_back(name);
    }
  }
  // With several, as in T5, only the model's code knows which are one.
  return candidates.size() == 1 ? std::optional(candidates.front()) : std::nullopt;
}

// Names that a trainer's own model has, and no loader of Hugging Face folders.
void refuse_trainers_own_names(const Container& container) {
  for (const auto& [name, tensor] : container) {
    if (name != "tok_embeddings.weight" && !name.ends_with(".experts.gate_and_up_projs")) continue;
    fail(
        "its names, such as {}, are a trainer's own and not Hugging Face's, and only a family "
        "could translate them. Export it with that trainer",
        name);
  }
}

// As when a trainer saves only what it trained. Where a model's names in memory are not its saved
// ones, this cannot tell.
void refuse_part_of_base(const Container& container, const Json& config, const Supplied& supplied) {
  std::vector<std::string> missing = supplied.tensor_names();
  size_t shared =
      std::erase_if(missing, [&](const auto& name) { return container.contains(name); });
  if (container.contains(kHeadName) && ties_head(config)) ++shared;
  if (shared < container.size()) return;
  const Json* layers = find_value(text_config(config), "num_hidden_layers");
  std::erase_if(missing, [&](std::string_view name) {
    constexpr std::string_view kLayer = "layers.";
    const std::string_view rest = name.substr(std::min(name.find(kLayer), name.size()));
    const auto layer = numbered(rest.substr(0, rest.find('.', kLayer.size())), kLayer);
    const bool mtp = name.find("mtp") != std::string_view::npos ||
                     (layer && layers != nullptr && layers->is_number() && *layers <= *layer);
    return mtp || name.ends_with("inv_freq") || name.find("scale_inv") != std::string_view::npos ||
           (name == kHeadName && ties_head(config));
  });
  if (missing.empty()) return;
  fail(
      "it lacks {}, which the model in {} has. Save the whole model or, if it needs none of those, "
      "give --config that folder's {} alone",
      list_some(missing), supplied.folder.string(), kConfigFile);
}

// ModelOpt and early GPTQ tools leave config.json as it was. Their file alone may be stale.
bool has_undeclared_codes(const fs::path& folder, const Container& container) {
  return std::ranges::any_of(list_folder(folder), describes_encoding) &&
         !std::ranges::all_of(
             container, [](const auto& entry) { return is_weight_dtype(entry.second.dtype); });
}

// A trainer that decodes a quantized model to train it keeps the config that it started from.
void drop_stale_quantization(const Container& container, Json& config, Checkpoint& checkpoint) {
  const bool plain = std::ranges::all_of(container, [](const auto& entry) {
    const DType dtype = entry.second.dtype;
    return (is_weight_dtype(dtype) || dtype == DType::kBool || dtype == DType::kI64) &&
           entry.first.find("weight_scale") == std::string::npos;
  });
  if (!plain || !declares_quantization(config)) return;
  erase_quantization(config);
  checkpoint.notes.emplace_back("no tensor is quantized, so quantization_config is left out");
}

}  // namespace

std::string reason_to_carry(const StatedSettings& config, const Supplied& supplied) {
  const auto type = in_context(
      config.origin, [&] { return optional_value<std::string>(config.values, "model_type"); });
  if (!type) return "since its config has no model_type";
  if (!has_family(config.values)) return fmt::format("since Reloom has no family for '{}'", *type);
  return supplied.carry ? "as was asked" : "";
}

std::string reason_not_to_decode(const fs::path& folder, const Container& container,
                                 const StatedSettings& stored, const Json& config) {
  return in_context(stored.origin, [&]() -> std::string {
    const Json* settings = find_value(stored.values, "quantization_config");
    if (settings == nullptr) {
      const bool elsewhere =
          declares_quantization(stored.values) || has_undeclared_codes(folder, container);
      return elsewhere ? "since Reloom cannot decode its quantization" : "";
    }
    const Family* family = find_family(required_value<std::string>(config, "model_type"));
    if (can_decode(stored.values, *family)) return "";
    return fmt::format("since Reloom cannot decode its quantization, '{}'",
                       optional_value<std::string>(*settings, "quant_method").value_or("unnamed"));
  });
}

bool is_embedding_name(std::string_view name) {
  constexpr std::string_view kSuffix = ".weight";
  if (!name.ends_with(kSuffix)) return false;
  name.remove_suffix(kSuffix.size());
  name.remove_prefix(name.rfind('.') + 1);
  return name == "embed_tokens" || name == "wte" || name == "word_embeddings" ||
         name == "embeddings" || name == "embed_in" || name == "tok_embeddings" ||
         name == "shared" || name == "embed";
}

void bind_carried(Checkpoint& checkpoint, Json config, Container container, SavedBy saved_by,
                  const std::string& reason, const Supplied& supplied) {
  in_context(checkpoint.path.string(), [&] {
    remove_wrappers(container, checkpoint);
    if (all_start_with(container, "base_model.model.")) {
      fail(
          "its names, such as {}, are those of a model inside PEFT's wrapper, which no loader "
          "takes. Save the adapter with save_pretrained and give it with --lora, or merge it first",
          container.begin()->first);
    }
    if (saved_by != SavedBy::kTrainer) return;
    refuse_trainers_own_names(container);
    if (supplied.base && !supplied.tolerant) refuse_part_of_base(container, config, supplied);
  });
  std::optional<std::string> original;
  if (saved_by == SavedBy::kTrainer) {
    // Transformer Engine's record of scaling, which no loader takes.
    const auto extra = std::erase_if(
        container, [](const auto& entry) { return entry.first.ends_with("._extra_state"); });
    if (extra > 0) checkpoint.set_aside["extra state"] = static_cast<int64_t>(extra);
    drop_stale_quantization(container, config, checkpoint);
    original = original_of_head(config, container);
  }
  std::vector<CarriedTensor> tensors;
  for (const auto& [name, tensor] : container) {
    if (!original || name != kHeadName) tensors.push_back({name, tensor.shape});
    if (!tensor.long_shape.empty()) checkpoint.long_shapes.by_name[name] = tensor.long_shape;
  }
  const auto model = in_context(checkpoint.path.string(),
                                [&] { return carried_model(config, std::move(tensors)); });
  Layout layout = carried_layout(*model);
  if (original) {
    layout.push_back(carried_tensor(*model, model->index(*original), std::string(kHeadName)));
    layout.back().replica = true;
  }
  checkpoint.details["carried"] = reason;
  checkpoint.notes.push_back(printable(fmt::format(
      "the model is carried, {}: its names and shapes are not checked against the config",
      reason)));
  bind_checkpoint(checkpoint, model, config, layout, std::move(container), supplied.tolerant);
}

}  // namespace reloom

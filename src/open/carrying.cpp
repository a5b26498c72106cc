#include "open/carrying.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/text.h"
#include "checkpoint/calibration.h"
#include "checkpoint/file_kinds.h"
#include "checkpoint/folder.h"
#include "layouts/carried.h"
#include "models/carried.h"
#include "models/family.h"
#include "models/modules/score_head.h"
#include "models/quantization.h"
#include "models/tensor_names.h"
#include "open/carried_codecs.h"
#include "open/carried_names.h"
#include "open/gptq_folders.h"

namespace reloom {
namespace {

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

// fully_shard makes a subclass, whose name transformers 4 saves and no engine knows.
void name_unsharded_class(Json& config, Checkpoint& checkpoint) {
  constexpr std::string_view kSharded = "FSDP";
  const auto classes = config.find("architectures");
  if (classes == config.end() || !classes->is_array()) return;
  for (Json& name : *classes) {
    if (!name.is_string() || !name.get<std::string>().starts_with(kSharded)) continue;
    name = name.get<std::string>().substr(kSharded.size());
    checkpoint.notes.emplace_back("FSDP's prefix is removed from the class that the config names");
  }
}

// ModelOpt's fused experts, which are transposed, the scales that AWQ gives activations, and GPTQ's
// embeddings.
bool has_undecoded_planes(const Container& container) {
  return std::ranges::any_of(container, [](const auto& entry) {
    return entry.first.ends_with("_proj_weight_scale") ||
           entry.first.ends_with(".pre_quant_scale") || is_packed_embedding(entry.first);
  });
}

// One for each plain tensor, and one for the planes of each quantized one.
std::vector<CarriedTensor> list_tensors(const Container& container, const CarriedCodecs& coded,
                                        Checkpoint& checkpoint) {
  std::vector<CarriedTensor> tensors;
  for (const auto& [name, tensor] : coded.tensors) tensors.push_back({name, tensor.shape});
  for (const auto& [name, tensor] : container) {
    if (coded.planes.contains(name)) continue;
    tensors.push_back({name, tensor.shape});
    if (!tensor.long_shape.empty()) checkpoint.long_shapes.by_name[name] = tensor.long_shape;
  }
  return tensors;
}

}  // namespace

bool holds_codes(const Container& container) {
  return std::ranges::any_of(container, [](const auto& entry) {
    const auto& [name, tensor] = entry;
    return (may_hold_codes(tensor.dtype) && !name.ends_with("._extra_state")) ||
           name.find("weight_scale") != std::string::npos;
  });
}

void drop_stale_quantization(const Container& container, Json& config, Checkpoint& checkpoint) {
  if (holds_codes(container) || !declares_quantization(config)) return;
  erase_quantization(config);
  checkpoint.notes.emplace_back("no tensor is quantized, so quantization_config is left out");
}

std::string reason_to_carry(const StatedSettings& config, const Supplied& supplied) {
  const auto type = in_context(
      config.origin, [&] { return optional_value<std::string>(config.values, "model_type"); });
  if (!type) return "since its config has no model_type";
  const Family* family = find_family(*type);
  if (family == nullptr) return fmt::format("since Reloom has no family for '{}'", *type);
  if (!has_family(config.values)) {
    const std::string head = foreign_head(config.values);
    return fmt::format("since Reloom's {} lacks {}", *type,
                       head.empty() ? family->beyond(config.values) : head);
  }
  return supplied.carry ? "as was asked" : "";
}

std::string reason_not_to_decode(const fs::path& folder, const Container& container,
                                 const StatedSettings& stored, const Json& config) {
  return in_context(stored.origin, [&]() -> std::string {
    const Json stated = with_quantization_on_top(stored.values);
    const Json* settings = find_value(stated, "quantization_config");
    if (settings == nullptr || settings->empty()) {
      // ModelOpt and early GPTQ tools leave config.json as it was. Their file alone may be stale.
      const bool elsewhere =
          declares_quantization(stored.values) ||
          (std::ranges::any_of(list_folder(folder), describes_encoding) && holds_codes(container));
      return elsewhere ? "since Reloom cannot decode its quantization" : "";
    }
    const Family* family = find_family(required_value<std::string>(config, "model_type"));
    const bool departs =
        has_undecoded_planes(container) ||
        (family->has_other_planes != nullptr && family->has_other_planes(container, *settings));
    if (can_decode(stored.values, *family) && !departs) return "";
    return fmt::format("since Reloom cannot decode its quantization, '{}'",
                       optional_value<std::string>(*settings, "quant_method").value_or("unnamed"));
  });
}

void bind_carried(Checkpoint& checkpoint, Json config, Container container, SavedBy saved_by,
                  const std::string& reason, const Supplied& supplied) {
  in_context(checkpoint.path.string(), [&] {
    clean_carried_names(container, config, checkpoint);
    if (saved_by == SavedBy::kTrainer)
      check_trainers_names(container, config, supplied, checkpoint);
  });
  name_unsharded_class(config, checkpoint);
  if (saved_by == SavedBy::kTrainer) drop_stale_quantization(container, config, checkpoint);
  const std::optional<std::string> original =
      saved_by == SavedBy::kTrainer ? original_of_head(config, container) : std::nullopt;
  const CarriedCodecs coded =
      in_context(checkpoint.path.string(), [&] { return find_carried_codecs(config, container); });
  take_calibration(coded.declared, container, checkpoint);
  if (!coded.obstacle.empty()) {
    checkpoint.notes.push_back(
        printable(fmt::format("its quantized tensors move as bytes, since {}", coded.obstacle)));
  }
  std::vector<CarriedTensor> tensors = list_tensors(container, coded, checkpoint);
  std::erase_if(tensors, [&](const auto& each) { return original && each.name == kHeadName; });
  // Once values are decoded, how they were stored is no setting of the model.
  Json compared = config;
  if (!coded.tensors.empty()) erase_quantization(compared);
  const auto model = in_context(checkpoint.path.string(),
                                [&] { return carried_model(compared, std::move(tensors)); });
  Layout layout = carried_layout(*model);
  for (StoredTensor& tensor : layout) {
    const auto found = coded.tensors.find(tensor.name);
    if (found != coded.tensors.end()) tensor.codec = found->second.codec;
  }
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

#include "adapters/adapter_form.h"

#include <algorithm>
#include <utility>

#include "adapters/plain_names.h"
#include "adapters/targets.h"
#include "base/json.h"
#include "layouts/hf.h"
#include "models/modules/decoder.h"

namespace reloom {
namespace {

Slot::Kind kind_in_transformers(const StoredTensor& tensor, const Parameter& parameter) {
  if (!parameter.is_matrix()) return Slot::Kind::kPlain;
  if (!tensor.name.ends_with(".weight")) return Slot::Kind::kParameter;
  const bool is_table = parameter.use == Use::kEmbedding || parameter.name == "vision.positions";
  return is_table ? Slot::Kind::kEmbedding : Slot::Kind::kModule;
}

// Routers are no linear layers, but for Gemma's, and DeepSeek-V4's grouped projection only looks
// like one.
bool has_own_forward(const StoredTensor& tensor, const Parameter& parameter) {
  return (parameter.use == Use::kRouter && !tensor.name.ends_with(".proj.weight")) ||
         parameter.local_name() == "attention.out_down";
}

constexpr std::string_view kInnerModel = "model.";

// Whether it was trained on AutoModel's class, as for embeddings, and its config says so.
bool is_of_bare_model(const LoneAdapter& adapter) {
  const Json* mapping = find_value(*adapter.config, "auto_mapping");
  const Json* task = find_value(*adapter.config, "task_type");
  const auto name =
      mapping == nullptr ? std::nullopt : optional_value<std::string>(*mapping, "base_model_class");
  if (task != nullptr ? *task != "FEATURE_EXTRACTION" : !name.value_or("").ends_with("Model")) {
    return false;
  }
  const std::string root = fmt::format("{}{}", kModelWrapper, kInnerModel);
  return std::ranges::none_of(adapter.fitted.changes.updates, [&](const Update& update) {
    return update.rows.name.starts_with(root) ||
           update.rows.name.find("lm_head.") != std::string::npos;
  });
}

// That class has no head, and so nothing in it is tied.
void keep_inner_model(std::vector<Slot>& slots) {
  std::erase_if(slots, [](const Slot& slot) { return !slot.place.name.starts_with(kInnerModel); });
  for (Slot& slot : slots) {
    slot.place.name.erase(0, kInnerModel.size());
    slot.tied = false;
  }
}

}  // namespace

bool is_adapter_layout(std::string_view layout) {
  return layout == "peft" || layout == "vllm" || layout == "sglang";
}

AdapterForm adapter_form(const LoneAdapter& adapter, std::string_view layout) {
  if (!is_adapter_layout(layout)) {
    fail(
        "{} holds an adapter, which converts to peft, vllm or sglang. For a whole model as {}, "
        "give the base model, and this with --lora",
        adapter.path.string(), layout);
  }
  if (layout == "vllm") return engine_form(adapter, AdapterForm::Loader::kVllm);
  if (layout == "sglang") return engine_form(adapter, AdapterForm::Loader::kSglang);
  return adapter.model().is_carried() ? carried_peft_form(adapter) : peft_form(adapter);
}

std::vector<Slot> family_slots(const LoneAdapter& adapter, bool as_saved) {
  const Model& model = adapter.model();
  Settings settings = model.settings();
  if (model.is_tied()) settings.set(kTied, false);
  const Model apart(settings);
  std::vector<Slot> slots;
  for (StoredTensor& tensor :
       hf_layout(apart, {as_saved ? ExpertForm::kSaved : ExpertForm::kInMemory, {}, false})) {
    const Parameter& first = apart[tensor.pieces.front().parameter];
    const Slot::Kind kind = kind_in_transformers(tensor, first);
    // PEFT takes a lone expert for a plain matrix, whichever way round it is held.
    const bool lone_and_turned =
        tensor.shape.size() == 3 && tensor.shape[0] == 1 && tensor.pieces.front().transposed();
    for (Piece& piece : tensor.pieces) {
      const std::string& name = apart[piece.parameter].name;
      piece.parameter = name == "head" ? model.head() : model.index(name);
    }
    slots.push_back({std::move(tensor), kind, kind == Slot::Kind::kEmbedding || lone_and_turned,
                     adapter.base_is_tied && (first.name == "embedding" || first.name == "head")});
  }
  return slots;
}

AdapterForm peft_form(const LoneAdapter& adapter) {
  const Model& model = adapter.model();
  const Targets trained(*adapter.config);
  AdapterForm form{AdapterForm::Loader::kPeft, "PEFT", family_slots(adapter, false)};
  if (is_of_bare_model(adapter)) keep_inner_model(form.slots);
  for (Slot& slot : form.slots) {
    const Parameter& parameter = model[slot.place.pieces.front().parameter];
    if (slot.kind == Slot::Kind::kModule &&
        (has_own_forward(slot.place, parameter) || trained.has_parameter(slot.place.name))) {
      slot.kind = Slot::Kind::kParameter;
    }
    if (parameter.local_name() == "mamba.out") slot.kind = Slot::Kind::kPlain;
    if (!parameter.is_expert_matrix()) continue;
    // PEFT takes these bare names for transformers 4's experts, and would adapt the fused ones.
    for (const std::string_view leaf : {"gate_proj", "up_proj", "down_proj"}) {
      form.other_names.push_back(fmt::format("{}.{}", module_of(slot.place.name), leaf));
    }
  }
  form.refusal = [](const Parameter& parameter) -> std::string {
    return parameter.local_name() == "mamba.out" ? "it refuses to adapt Mamba's out_proj"
                                                 : "it has no factors for such a tensor";
  };
  return form;
}

}  // namespace reloom

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "adapters/adapter_form.h"
#include "adapters/adapter_tensors.h"
#include "adapters/live_names.h"
#include "adapters/settings.h"
#include "base/json.h"
#include "base/text.h"
#include "layouts/carried.h"
#include "models/tensor_names.h"

// Only the adapter shows what transformers calls a carried model's tensors, so its names stay.
namespace reloom {
namespace {

// The module or tensor that an adapter's tensor is for.
std::string live_part(std::string_view name) {
  constexpr std::string_view kModelWrapper = "base_model.model.";
  if (name.starts_with(kModelWrapper)) name.remove_prefix(kModelWrapper.size());
  for (const std::string_view mark : {".lora_", " ("}) name = name.substr(0, name.find(mark));
  std::string plain = without_layer_wrappers(std::string(name));
  constexpr std::string_view kTokens = ".token_adapter";
  if (const size_t at = plain.find(kTokens); at != std::string::npos) {
    plain.erase(at, plain.ends_with("_delta") ? std::string::npos : kTokens.size());
  }
  return plain;
}

bool is_one_expert(const std::string& module) {
  const std::vector<std::string> parts = name_parts(module);
  return parts.size() > 2 && parts[parts.size() - 3] == "experts" &&
         parse_count(parts[parts.size() - 2]);
}

class CarriedSlots {
 public:
  explicit CarriedSlots(const LoneAdapter& adapter)
      : adapter_(adapter), names_(adapter.model()), targets_(*adapter.config) {}

  std::vector<Slot> find() && {
    const Changes& changes = adapter_.fitted.changes;
    for (const Update& update : changes.updates) add_update(update);
    for (const Replacement& replacement : changes.replacements) {
      add_plain(live_part(replacement.place.name), replacement.place.pieces.front().parameter);
    }
    for (const TrainedRows& rows : changes.trained_rows) {
      add_plain(live_part(rows.values.name) + ".weight", rows.parameter);
    }
    add_tied_head();
    add_neighbours();
    std::vector<Slot> slots;
    slots.reserve(slots_.size());
    for (auto& [name, slot] : slots_) slots.push_back(std::move(slot));
    // PEFT wraps a module's parameters in the order in which it holds them.
    std::stable_partition(slots.begin(), slots.end(), [](const Slot& slot) {
      return !slot.place.name.ends_with(".down_proj");
    });
    return slots;
  }

 private:
  [[nodiscard]] std::optional<LiveTensor> holding(const std::string& name, size_t parameter) const {
    std::optional<LiveTensor> found = names_.find(name);
    if (found && std::ranges::count(found->place.pieces, parameter, &Piece::parameter) == 0) {
      found.reset();
    }
    return found;
  }

  [[noreturn]] void fail_unnamed(size_t parameter) const {
    fail(
        "Reloom has no family for '{}', so it cannot tell how transformers 5 holds {}. Merge the "
        "adapter with --lora",
        adapter_.model().model_type(), adapter_.model()[parameter].name);
  }

  void add_update(const Update& update) {
    if (adapter_.model()[update.parameter].shape.size() < 2) return;  // It goes with its matrix.
    const std::string module = live_part(update.rows.name);
    std::set<std::string> leaves = targets_.parameter_leaves();
    leaves.insert("weight");
    for (const std::string& leaf : leaves) {
      const std::string name = fmt::format("{}.{}", module, leaf);
      if (const auto known = slots_.find(name);
          known != slots_.end() && std::ranges::count(known->second.place.pieces, update.parameter,
                                                      &Piece::parameter) != 0) {
        return;
      }
      const std::optional<LiveTensor> live = holding(name, update.parameter);
      if (live && !is_one_expert(module)) return add_adapted(name, *live, update);
    }
    fail_unnamed(update.parameter);
  }

  void add_adapted(const std::string& name, const LiveTensor& live, const Update& update) {
    Slot slot{live.place, Slot::Kind::kModule};
    slot.place.name = name;
    const auto rows_are = [&](std::string_view factor) {
      return update.rows.name.find(factor) != std::string::npos;
    };
    if (targets_.has_parameter(name)) slot.kind = Slot::Kind::kParameter;
    if (rows_are(".lora_embedding_")) slot.kind = Slot::Kind::kEmbedding;
    slot.a_along_rows = rows_are(".lora_A") || rows_are(".lora_embedding_A");
    if (live.shape.size() == 3 && live.shape[0] > 1 && !update.flat) {
      // Otherwise only a PEFT that turns the factors as today's does shows which are the inputs.
      if (live.outputs_first) {
        slot.a_along_rows = false;
      } else if (read_adapter_settings(adapter_.fitted.folder).expert_rule != ExpertRule::kInputs) {
        fail_unnamed(update.parameter);
      }
    }
    slots_[name] = std::move(slot);
  }

  void add_plain(std::string name, size_t parameter) {
    // The copy that a tie implies has the other tensor's name.
    if (!holding(name, parameter)) name = adapter_.model()[parameter].name;
    std::optional<LiveTensor> live = holding(name, parameter);
    if (!live || is_one_expert(module_of(name))) fail_unnamed(parameter);
    live->place.name = name;
    slots_.try_emplace(name, Slot{std::move(live->place)});
  }

  // Where both are changed alike, the changes have only the embedding's.
  void add_tied_head() {
    if (!adapter_.base_is_tied) return;
    std::optional<Slot> head;
    for (auto& [name, slot] : slots_) {
      slot.tied = is_embedding_name(name) || is_head_name(name);
      if (is_embedding_name(name) && !names_.find(std::string(kHeadName))) head = slot;
    }
    if (!head) return;
    head->place.name = kHeadName;
    head->a_along_rows = false;
    if (head->kind == Slot::Kind::kEmbedding) head->kind = Slot::Kind::kModule;
    slots_.try_emplace(head->place.name, *head);
  }

  // These show whether a module is saved whole.
  void add_neighbours() {
    const Model& model = adapter_.model();
    std::set<size_t> placed;
    std::vector<std::string> named;
    named.reserve(slots_.size());
    for (const auto& [name, slot] : slots_) {
      named.push_back(name);
      for (const Piece& piece : slot.place.pieces) placed.insert(piece.parameter);
    }
    for (const std::string& name : named) {
      const size_t stem = module_of(names_.plain(name)).size();
      for (const size_t other : names_.beside(name)) {
        if (!placed.insert(other).second) continue;
        const std::string its = module_of(name) + names_.plain(model[other].name).substr(stem);
        slots_.try_emplace(its, Slot{carried_tensor(model, other, its)});
      }
    }
  }

  const LoneAdapter& adapter_;
  LiveNames names_;
  Targets targets_;
  std::map<std::string, Slot> slots_;
};

}  // namespace

AdapterForm carried_peft_form(const LoneAdapter& adapter) {
  return {.loader = AdapterForm::Loader::kPeft,
          .loader_name = "PEFT",
          .slots = CarriedSlots(adapter).find(),
          .needs_full_names = true,
          .refusal = [](const Parameter&) { return "it has no factors for such a tensor"; }};
}

}  // namespace reloom

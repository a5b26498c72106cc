#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "adapters/adapter_tensors.h"
#include "adapters/targets.h"
#include "adapters/vocabulary.h"
#include "models/family.h"
#include "save/adapter_plan.h"

// PEFT's modules_to_save, trained biases and trainable tokens.
namespace reloom {
namespace {

class SavedPlanner {
 public:
  SavedPlanner(const ChangeIndex& changes, AdapterPlan& plan) : changes_(changes), plan_(plan) {
    for (const LoraModule& module : plan.modules) {
      wrappers_[module_of(module.slot->place.name)] += kLayerWrapper;
    }
    for (const Slot& slot : plan.form.slots) replaced_[slot.place.name] = replacement_of(slot);
  }

  void plan() {
    add_tokens();
    const Slot* shared = shared_end();
    std::set<std::string> whole;
    for (const Slot& slot : plan_.form.slots) {
      const Replacement* replacement = replaced_.at(slot.place.name);
      if (replacement == nullptr) continue;
      const std::string module = module_of(slot.place.name);
      // The tie gives it these values already.
      if (slot.tied && shared != nullptr && shared != &slot && replacement->frozen) continue;
      if (is_whole(module)) whole.insert(module);
      const auto wrapper = wrappers_.find(module);
      std::string name = slot.place.name;
      if (wrapper != wrappers_.end()) name.insert(module.size(), wrapper->second);
      plan_.saved.push_back({&slot, name, dtype_of(slot)});
    }
    for (const std::string& module : whole) {
      bool is_inner = false;
      for (std::string outer = module; !is_inner && outer.find('.') != std::string::npos;) {
        is_inner = whole.contains(outer = module_of(outer));
      }
      if (!is_inner) plan_.saved_modules.push_back(module);
    }
  }

 private:
  [[noreturn]] static void refuse(const Slot& slot, std::string_view reason) {
    fail("PEFT cannot load the change to {}: {}. Merge the adapter with --lora", slot.place.name,
         reason);
  }

  template <typename Visit>
  void for_each_replacement(const Slot& slot, const Visit& visit) const {
    for (const Piece& piece : slot.place.pieces) {
      const Range experts = piece.region[kExpert];
      for (int64_t expert = experts.begin; expert < experts.end(); ++expert) {
        visit(changes_.replacement(piece.parameter, expert));
      }
    }
  }

  [[nodiscard]] const Replacement* replacement_of(const Slot& slot) const {
    const Replacement* any = nullptr;
    bool all = true;
    for_each_replacement(slot, [&](const Replacement* found) {
      all = all && found != nullptr;
      if (any == nullptr) any = found;
    });
    if (any != nullptr && !all) refuse(slot, "the adapter holds only a part of that tensor");
    return any;
  }

  [[nodiscard]] DType dtype_of(const Slot& slot) const {
    std::optional<DType> common;
    for_each_replacement(slot, [&](const Replacement* found) {
      const DType own = found->values.dtype;
      common = common.value_or(own) == own ? own : DType::kF32;
    });
    return common.value_or(DType::kF32);
  }

  // Whether all in it is replaced, and nothing in it is wrapped.
  [[nodiscard]] bool is_whole(const std::string& module) const {
    const std::string start = module + ".";
    const auto wrapped = wrappers_.lower_bound(start);
    if (wrappers_.contains(module) ||
        (wrapped != wrappers_.end() && wrapped->first.starts_with(start))) {
      return false;
    }
    for (auto entry = replaced_.lower_bound(start);
         entry != replaced_.end() && entry->first.starts_with(start); ++entry) {
      if (entry->second == nullptr) return false;
    }
    return true;
  }

  [[nodiscard]] std::vector<const Slot*> tied_ends() const {
    std::vector<const Slot*> ends;
    for (const Slot& slot : plan_.form.slots) {
      if (slot.tied) ends.push_back(&slot);
    }
    return ends;
  }

  // A module of modules_to_save is a copy, but values under a wrapper are loaded into the tensor
  // that the embedding and the head share. Gives the end that does so, if any.
  [[nodiscard]] const Slot* shared_end() const {
    const std::vector<const Slot*> ends = tied_ends();
    const auto shared = std::ranges::find_if(ends, [&](const Slot* end) {
      return replaced_.at(end->place.name) != nullptr && !is_whole(module_of(end->place.name));
    });
    if (shared == ends.end()) return nullptr;
    const Replacement* values = replaced_.at((*shared)->place.name);
    for (const Slot* end : ends) {
      const Replacement* own = replaced_.at(end->place.name);
      if (own == nullptr ||
          (own != values && !own->frozen && !is_whole(module_of(end->place.name)))) {
        refuse(**shared, "it would load the same values into the tied embedding and head");
      }
    }
    return *shared;
  }

  [[nodiscard]] const TrainedRows* tokens_of(const Slot& slot) const {
    return changes_.trained_rows(slot.place.pieces.front().parameter);
  }

  // PEFT gives a tied head its embedding's tokens, unless it lists others of its own.
  void add_tokens() {
    const TrainedRows* embeddings = nullptr;
    for (const Slot& slot : plan_.form.slots) {
      const TrainedRows* rows = tokens_of(slot);
      const std::string module = module_of(slot.place.name);
      const bool is_head = slot.tied && module.ends_with("lm_head");
      if (rows == nullptr) continue;
      if (!wrappers_.try_emplace(module, ".token_adapter.base_layer").second) {
        refuse(slot, "it has both factors and trainable tokens");
      }
      if (slot.tied && !is_head) embeddings = rows;
      if (!is_head) plan_.tokens.push_back({module, rows});
    }
    for (const Slot* end : tied_ends()) {
      const TrainedRows* rows = tokens_of(*end);
      const std::string module = module_of(end->place.name);
      if (!module.ends_with("lm_head") || rows == embeddings) continue;
      if (rows != nullptr && (embeddings == nullptr || rows->tokens != embeddings->tokens)) {
        plan_.tokens.push_back({module, rows});
      } else if (rows == nullptr || !have_same_values(rows->values, embeddings->values)) {
        refuse(*end, "it would give that the trained tokens of the tied embedding");
      }
    }
  }

  const ChangeIndex& changes_;
  AdapterPlan& plan_;
  std::map<std::string, std::string> wrappers_;  // By module: what follows it in a tensor's name.
  std::map<std::string, const Replacement*> replaced_;
};

}  // namespace

void plan_saved_values(const LoneAdapter& adapter, const ChangeIndex& changes, AdapterPlan& plan) {
  SavedPlanner(changes, plan).plan();
  // PEFT only warns if it finds none of the names, as in the language model alone.
  if (const Family* family = adapter.model().settings().family;
      family != nullptr && !family->config_root.empty()) {
    plan.notes.push_back(fmt::format(
        "the names are those of the whole {}; load the base with its towers, or give the language "
        "model's own config",
        family->model_type));
  }
  const int64_t tokens = count_tokens(adapter.model());
  if (tokens != count_tokens(*adapter.unadapted)) {
    plan.notes.push_back(
        fmt::format("call resize_token_embeddings({}) on the base before PEFT loads this", tokens));
  }
}

}  // namespace reloom

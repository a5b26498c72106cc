#include "layouts/hf.h"

#include <map>

namespace reloom {
namespace {

constexpr std::string_view kPurpose = "a layout under other names";

const Stem& stem_of(const Family& family, const Parameter& parameter) {
  return family.stems[static_cast<size_t>(parameter.tower)];
}

std::optional<Placed> placed_in(const Model& model, size_t parameter, const ExpertRows* form) {
  const Family& family = model.family(kPurpose);
  if (form == nullptr) return placed_from(model, parameter, {family.hf});
  return placed_from(model, parameter, {form->places, family.hf});
}

bool is_there(const Model& model, const Placed& placed, const HasTensor& has) {
  const Parameter& first = model[placed.parts.front()];
  const Stem& stem = stem_of(model.family(kPurpose), first);
  std::vector<std::string> names = placed.names();
  if (placed.place.codec != nullptr) {
    names = StoredTensor{names.front(), {}, {}, placed.place.codec()}.keys();
  }
  return std::ranges::any_of(
      spellings(prefixes_of(first, stem, layer_number(model, first, stem)), names),
      [&](const std::string& name) { return has(for_expert(name, 0)); });
}

// Any one matrix shows a layer's form, so that another that is missing gets reported under its own
// name. A live model's packed experts are no tensors, but its router still tells.
std::map<int, const ExpertRows*> stored_forms(const Model& model, const HasTensor& has) {
  std::map<int, const ExpertRows*> forms;
  const auto look_at = [&](auto is_sign) {
    for (size_t index = 0; index < model.parameters().size(); ++index) {
      if (!is_sign(model[index])) continue;
      for (const ExpertRows& form : model.family(kPurpose).experts) {
        if (forms.contains(model[index].layer)) break;
        const std::optional<Placed> placed = placed_in(model, index, &form);
        if (placed && is_there(model, *placed, has)) forms[model[index].layer] = &form;
      }
    }
  };
  look_at([](const Parameter& parameter) { return parameter.is_expert_matrix(); });
  look_at(
      [](const Parameter& parameter) { return parameter.use == Use::kRouter && !parameter.bias; });
  return forms;
}

}  // namespace

Layout hf_layout(const Model& model, const HfOptions& options) {
  const Family& family = model.family(kPurpose);
  const ExpertRows* form = family.find(options.experts);
  if (form == nullptr) form = family.find(ExpertForm::kSaved);
  Layout layout;
  for (size_t index = 0; index < model.parameters().size(); ++index) {
    const Parameter& parameter = model[index];
    std::optional<Placed> placed = placed_in(model, index, form);
    if (!placed || (!options.mtp && parameter.is_mtp())) continue;
    if (options.down_transposed && parameter.local_name() == "experts.down") {
      placed->place.transposed = *options.down_transposed;
    }
    add_resolved(model, *placed, stem_of(family, parameter), {}, layout);
  }
  return layout;
}

StoredHfLayout stored_hf_layout(const Model& model, const HasTensor& has) {
  const Family& family = model.family(kPurpose);
  const std::map<int, const ExpertRows*> forms = stored_forms(model, has);
  std::optional<Placed> head;
  if (model.is_tied()) head = tied_head(model, {family.hf});
  if (head && !is_there(model, *head, has)) head.reset();

  StoredHfLayout stored;
  bool embedding_stored = true;
  for (size_t index = 0; index < model.parameters().size(); ++index) {
    const auto found = forms.find(model[index].layer);
    const ExpertRows* form = found == forms.end() ? family.find(ExpertForm::kSaved) : found->second;
    const std::optional<Placed> placed = placed_in(model, index, form);
    if (!placed) continue;
    if (head && index == head->parts.front() && !is_there(model, *placed, has)) {
      embedding_stored = false;
      continue;
    }
    add_resolved(model, *placed, stem_of(family, model[index]), has, stored.layout);
    stored.automodel |= (form != nullptr && form->form == ExpertForm::kAutomodel) ||
                        stored.layout.back().name.find(".attn_module.") != std::string::npos;
  }
  if (head) {
    add_resolved(model, *head, family.stems.front(), has, stored.layout);
    stored.layout.back().replica = embedding_stored;
  }
  return stored;
}

std::string_view hf_set_aside_rule(std::string_view name) {
  if (name.ends_with("._extra_state")) return "extra state";
  // Older Llama files hold these. transformers recomputes them from the config.
  return name.ends_with(".rotary_emb.inv_freq") ? "rotary frequencies" : "";
}

}  // namespace reloom

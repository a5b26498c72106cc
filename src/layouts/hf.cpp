#include "layouts/hf.h"

#include <iterator>
#include <map>

#include "layouts/idle.h"

namespace reloom {
namespace {

constexpr std::string_view kPurpose = "a layout under other names";

// A model under the names that it is saved with or, given `renamed`, under those that
// transformers holds it by.
struct Naming {
  const Model& model;
  const ExpertRows* renamed = nullptr;

  [[nodiscard]] const Family& family() const { return model.family(kPurpose); }
  [[nodiscard]] std::span<const Place> own_places() const {
    return renamed == nullptr ? std::span<const Place>() : renamed->places;
  }
  [[nodiscard]] Stem stem_of(const Parameter& parameter) const {
    const auto& stems =
        renamed == nullptr ? family().stems : renamed->stems.value_or(family().stems);
    return stems[static_cast<size_t>(parameter.tower)];
  }
  [[nodiscard]] std::optional<Placed> placed_in(size_t parameter, const ExpertRows* form) const {
    if (form == nullptr) return placed_from(model, parameter, {own_places(), family().hf});
    return placed_from(model, parameter, {form->places, own_places(), family().hf});
  }
};

bool is_there(const Naming& naming, const Placed& placed, const HasTensor& has) {
  const Parameter& first = naming.model[placed.parts.front()];
  const Stem stem = naming.stem_of(first);
  std::vector<std::string> names = placed.names();
  if (placed.place.codec != nullptr) {
    names = StoredTensor{names.front(), {}, {}, placed.place.codec()}.keys();
  }
  return std::ranges::any_of(
      spellings(prefixes_of(first, stem, layer_number(naming.model, first, stem)), names),
      [&](const std::string& name) { return has(for_expert(name, 0)); });
}

// Any one matrix shows a layer's form, so that another that is missing gets reported under its own
// name. A live model's packed experts are no tensors, but its router still tells.
std::map<int, const ExpertRows*> stored_forms(const Naming& naming, const HasTensor& has) {
  const Model& model = naming.model;
  std::map<int, const ExpertRows*> forms;
  const auto look_at = [&](auto is_sign) {
    for (size_t index = 0; index < model.parameters().size(); ++index) {
      if (!is_sign(model[index])) continue;
      for (const ExpertRows& form : model.family(kPurpose).experts) {
        if (forms.contains(model[index].layer)) break;
        if (form.stems && &form != naming.renamed) continue;
        const std::optional<Placed> placed = naming.placed_in(index, &form);
        if (placed && is_there(naming, *placed, has)) forms[model[index].layer] = &form;
      }
    }
  };
  look_at([](const Parameter& parameter) { return parameter.is_expert_matrix(); });
  look_at(
      [](const Parameter& parameter) { return parameter.use == Use::kRouter && !parameter.bias; });
  return forms;
}

StoredHfLayout stored_under(const Naming& naming, const HasTensor& has) {
  const Model& model = naming.model;
  const Family& family = naming.family();
  const std::map<int, const ExpertRows*> forms = stored_forms(naming, has);
  std::optional<Placed> head;
  if (model.is_tied()) head = tied_head(model, {naming.own_places(), family.hf});
  if (head && !is_there(naming, *head, has)) head.reset();

  StoredHfLayout stored;
  bool embedding_stored = true;
  for (size_t index = 0; index < model.parameters().size(); ++index) {
    const auto found = forms.find(model[index].layer);
    const ExpertRows* form = found == forms.end() ? family.find(ExpertForm::kSaved) : found->second;
    const std::optional<Placed> placed = naming.placed_in(index, form);
    if (!placed) continue;
    if (head && index == head->parts.front() && !is_there(naming, *placed, has)) {
      embedding_stored = false;
      continue;
    }
    add_resolved(model, *placed, naming.stem_of(model[index]), has, stored.layout);
    stored.automodel |= (form != nullptr && form->form == ExpertForm::kAutomodel) ||
                        stored.layout.back().name.find(".attn_module.") != std::string::npos;
  }
  if (head) {
    add_resolved(model, *head, naming.stem_of(model[model.embedding()]), has, stored.layout);
    stored.layout.back().replica = embedding_stored;
  }
  return stored;
}

}  // namespace

Layout hf_layout(const Model& model, const HfOptions& options) {
  const Family& family = model.family(kPurpose);
  const ExpertRows* form = family.find(options.experts);
  if (form == nullptr) form = family.find(ExpertForm::kSaved);
  const Naming naming{model, form != nullptr && form->stems ? form : nullptr};
  Layout layout;
  for (size_t index = 0; index < model.parameters().size(); ++index) {
    const Parameter& parameter = model[index];
    std::optional<Placed> placed = naming.placed_in(index, form);
    if (!placed || (!options.mtp && parameter.is_mtp())) continue;
    if (options.down_transposed && parameter.local_name() == "experts.down") {
      placed->place.transposed = *options.down_transposed;
    }
    add_resolved(model, *placed, naming.stem_of(parameter), {}, layout);
  }
  return layout;
}

StoredHfLayout stored_hf_layout(const Model& model, const HasTensor& has) {
  if (const auto padded = with_idle_weights(model, kIdleInReleases)) {
    StoredHfLayout stored = stored_hf_layout(*padded, has);
    stored.layout = idle_as_padding(std::move(stored.layout), *padded, model);
    std::erase_if(stored.layout, [&](const StoredTensor& tensor) {
      return tensor.pieces.front().parameter == Piece::kPadding && !has(tensor.name);
    });
    return stored;
  }
  // A name can mean another tensor in another set, so a checkpoint has one set throughout.
  const auto found = [&](const StoredHfLayout& stored) {
    return std::ranges::count_if(stored.layout, has, &StoredTensor::name);
  };
  StoredHfLayout best = stored_under({model}, has);
  for (const ExpertRows& form : model.family(kPurpose).experts) {
    if (!form.stems || found(best) == std::ssize(best.layout)) continue;
    StoredHfLayout held = stored_under({model, &form}, has);
    if (found(held) > found(best)) best = std::move(held);
  }
  return best;
}

std::vector<std::string> hf_spellings(const Model& model, size_t parameter) {
  const ExpertRows* in_memory = model.family(kPurpose).find(ExpertForm::kInMemory);
  std::vector<std::string> all;
  for (const Naming& naming : {Naming{model}, Naming{model, in_memory}}) {
    const Stem stem = naming.stem_of(model[parameter]);
    const auto prefixes =
        prefixes_of(model[parameter], stem, layer_number(model, model[parameter], stem));
    if (const std::optional<Placed> placed = naming.placed_in(parameter, nullptr)) {
      std::ranges::move(spellings(prefixes, placed->names()), std::back_inserter(all));
    }
  }
  return all;
}

bool is_rotary_table(std::string_view name) {
  return name.find("rotary") != std::string_view::npos &&
         (name.ends_with("cos_cached") || name.ends_with("sin_cached"));
}

std::string_view hf_set_aside_rule(std::string_view name) {
  if (name.ends_with("._extra_state")) return "extra state";
  if (is_rotary_table(name)) return kRotaryTablesRule;
  // Older Llama files hold these. transformers recomputes them from the config.
  return name.find("rotary") != std::string_view::npos && name.ends_with("inv_freq")
             ? "rotary frequencies"
             : "";
}

}  // namespace reloom

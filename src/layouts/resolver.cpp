#include "layouts/resolver.h"

#include "models/module.h"
#include "models/modules/mtp.h"

namespace reloom {
namespace {

constexpr std::string_view kBias = ".bias";

bool lists(std::string_view words, std::string_view word) {
  for (size_t at = words.find(word); at != std::string_view::npos; at = words.find(word, at + 1)) {
    const size_t end = at + word.size();
    if ((at == 0 || words[at - 1] == ' ') && (end == words.size() || words[end] == ' '))
      return true;
  }
  return false;
}

Rows halved(const Model& model, size_t parameter, int64_t heads) {
  const int64_t head = model[parameter].size[kRow] / heads;
  Rows rows(static_cast<size_t>(heads * head));
  for (int64_t row = 0; row < heads * head; ++row) {
    rows[row] = {parameter, {row, 1}, row / head * head + row % 2 * (head / 2) + row % head / 2};
  }
  return rows;
}

bool serves_bias(const Place& place, std::string_view local) {
  return local.ends_with(kBias) && place.names.find('*') != std::string_view::npos &&
         lists(place.parts, local.substr(0, local.size() - kBias.size()));
}

template <typename Serves>
const Place* first_place(Tables tables, std::string_view local, Serves serves) {
  for (const std::span<const Place> table : tables) {
    for (const Place& place : table) {
      if ((lists(place.parts, local) || serves_bias(place, local)) && serves(place)) return &place;
    }
  }
  return nullptr;
}

}  // namespace

std::vector<std::string> Placed::names() const {
  std::vector<std::string> all;
  for (const std::string_view word : words_of(place.names)) {
    std::string& name = all.emplace_back(word);
    if (const size_t star = name.find('*'); star != std::string::npos) {
      name.replace(star, 1, bias ? "bias" : "weight");
    }
  }
  return all;
}

const Place* find_place(Tables tables, std::string_view local) {
  return first_place(tables, local, [](const Place&) { return true; });
}

std::optional<Placed> placed_with(const Model& model, size_t parameter, Tables tables) {
  const std::string_view local = model[parameter].local_name();
  const Place* place = first_place(tables, local, [&](const Place& each) {
    return each.when == nullptr || each.when(model.settings(), model[parameter].layer);
  });
  if (place == nullptr) return std::nullopt;
  Placed placed{*place, {}, !lists(place->parts, local)};
  if (place->parts.find(' ') == std::string_view::npos) {
    placed.parts = {parameter};
    return placed;
  }
  for (const std::string_view part : words_of(place->parts)) {
    const auto found = model.beside(parameter, std::string(part).append(placed.bias ? kBias : ""));
    if (found) placed.parts.push_back(*found);
  }
  return placed;
}

std::optional<Placed> placed_from(const Model& model, size_t parameter, Tables tables) {
  std::optional<Placed> placed = placed_with(model, parameter, tables);
  if (placed && placed->parts.front() != parameter) placed.reset();
  return placed;
}

Placed tied_head(const Model& model, Tables tables) {
  const Place* place = find_place(tables, "head");
  if (place == nullptr) fail("internal error: no row places the head");
  return {*place, {model.embedding()}};
}

std::vector<size_t> fused_with(const Model& model, size_t parameter) {
  const Module* module = model[parameter].module;
  if (module == nullptr) return {parameter};
  const std::optional<Placed> placed = placed_with(model, parameter, {module->megatron});
  return placed ? placed->parts : std::vector{parameter};
}

std::optional<size_t> second_of_pair(const Model& model, size_t parameter) {
  const Module* module = model[parameter].module;
  if (module == nullptr) return std::nullopt;
  const std::optional<Placed> placed = placed_from(model, parameter, {module->megatron});
  if (!placed || placed->parts.size() != 2) return std::nullopt;
  const bool gated = placed->place.split == Split::kEachPart && placed->place.sections.empty();
  return gated ? std::optional(placed->parts[1]) : std::nullopt;
}

int layer_number(const Model& model, const Parameter& parameter, const Stem& stem) {
  if (stem.layer_a_module && stem.inner.empty()) {
    if (!parameter.is_mtp()) return parameter.block;
    // What stands around a layer's modules goes with the nearer of them.
    const int nearer = parameter.local_name() == "mtp.final_norm" ? kModulesInMtpLayer - 1 : 0;
    return (parameter.layer - model.layers()) * kModulesInMtpLayer +
           (parameter.block == kNoLayer ? nearer : parameter.block);
  }
  return parameter.layer - (parameter.is_mtp() && !stem.numbered_on ? model.layers() : 0);
}

std::vector<std::string> prefixes_of(const Parameter& parameter, const Stem& stem,
                                     std::optional<int> number) {
  std::vector<std::string> roots;
  for (const std::string_view root : words_of(stem.root)) roots.emplace_back(root);
  if (roots.empty()) roots.emplace_back();
  if (parameter.layer == kNoLayer) return roots;
  const bool aside = parameter.module != nullptr && parameter.module->aside;
  std::vector<std::string> starts;
  for (const std::string& root : roots) {
    for (const std::string_view layers : words_of(aside ? stem.side_layers : stem.layers))
      starts.push_back(root + std::string(layers));
  }
  std::vector<std::string> all;
  for (std::string& start : starts) {
    if (number) start += fmt::format("{}.", *number);
    if (parameter.block == kNoLayer || stem.inner.empty()) {
      all.push_back(std::move(start));
      continue;
    }
    for (const std::string_view inner : words_of(stem.inner)) {
      all.push_back(start + std::string(inner));
      if (stem.layer_a_module) all.back() += fmt::format("{}.", parameter.block);
    }
  }
  if (parameter.block == kNoLayer || parameter.module->wraps) return all;
  for (std::string& prefix : all) prefix += stem.wrapped;
  return all;
}

std::vector<std::string> spellings(std::span<const std::string> prefixes,
                                   std::span<const std::string> names) {
  std::vector<std::string> all;
  for (const std::string& prefix : prefixes) {
    for (const std::string& name : names) {
      all.push_back(name.starts_with('/') ? name.substr(1) : prefix + name);
    }
  }
  return all;
}

const std::string& choose_spelling(std::span<const std::string> names, const HasTensor& has) {
  if (!has || names.size() == 1) return names.front();
  const auto found = std::ranges::find_if(
      names, [&](const std::string& name) { return has(for_expert(name, 0)); });
  return found == names.end() ? names.front() : *found;
}

std::string for_expert(std::string name, int64_t expert) {
  const size_t at = name.find("{}");
  if (at != std::string::npos) name.replace(at, 2, std::to_string(expert));
  return name;
}

Rows rows_of(const Model& model, const Placed& placed) {
  const Place& place = placed.place;
  if (place.alternating) return alternating(model, placed.parts.at(0), placed.parts.at(1));
  if (place.halved_heads != nullptr) {
    return halved(model, placed.parts.front(), model.settings()[*place.halved_heads]);
  }
  return grouped(model, placed.parts,
                 place.groups == nullptr ? 1 : model.settings()[*place.groups]);
}

StoredTensor resolve(const Model& model, const Placed& placed, std::string name, const Rows& rows,
                     std::optional<int64_t> expert) {
  StoredTensor tensor = join_rows(model, std::move(name), rows, {expert, placed.place.transposed});
  tensor.shift = placed.place.shift;
  if (placed.place.codec != nullptr) tensor.codec = placed.place.codec();
  return tensor;
}

void add_resolved(const Model& model, const Placed& placed, const std::string& name,
                  Layout& layout) {
  const Rows rows = rows_of(model, placed);
  if (name.find("{}") == std::string::npos) {
    return layout.push_back(resolve(model, placed, name, rows));
  }
  for (int64_t expert = 0; expert < model[placed.parts.front()].size[kExpert]; ++expert) {
    layout.push_back(resolve(model, placed, for_expert(name, expert), rows, expert));
  }
}

void add_resolved(const Model& model, const Placed& placed, const Stem& stem, const HasTensor& has,
                  Layout& layout) {
  const Parameter& first = model[placed.parts.front()];
  const auto prefixes = prefixes_of(first, stem, layer_number(model, first, stem));
  add_resolved(model, placed, choose_spelling(spellings(prefixes, placed.names()), has), layout);
}

}  // namespace reloom

#include "adapters/lora_module.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "adapters/targets.h"

namespace reloom {
namespace {

using StackPart = FactorStack::Part;

int64_t length_along(const StoredTensor& tensor, Axis axis) {
  const int stored = tensor.pieces.front().along[axis].axis;
  return stored == Along::kNowhere ? 1 : tensor.shape[static_cast<size_t>(stored)];
}

int64_t origin_along(const Piece& piece, Axis axis) {
  const int stored = piece.along[axis].axis;
  return stored == Along::kNowhere ? 0 : piece.origin[static_cast<size_t>(stored)];
}

// A piece of a slot, within one of its experts, and the update that it gets.
struct Term {
  const Piece* piece;
  const Update* update;
  int64_t expert;  // As the update's factors number it.

  [[nodiscard]] StackPart of_rows(const Factor& factor, int64_t in_slot) const {
    return {&factor,
            expert,
            {in_slot, 1},
            piece->region[kRow],
            origin_along(*piece, kRow),
            piece->along[kRow].step};
  }
  [[nodiscard]] StackPart of_columns(const Factor& factor, int64_t in_slot) const {
    return {&factor, expert, {in_slot, 1}, {0, factor.length}};
  }
};

// Joins a part to the previous expert's, so that a stack of experts is read in one go.
class StackBuilder {
 public:
  explicit StackBuilder(FactorStack& stack) : stack_(stack) {}

  void add(const StackPart& part) {
    const auto [last, is_new] =
        latest_.try_emplace({part.factor, part.position}, stack_.parts.size());
    if (!is_new) {
      StackPart& before = stack_.parts[last->second];
      if (before.experts.end() == part.experts.begin && before.first_rank == part.first_rank &&
          before.first_expert + before.experts.size == part.first_expert) {
        ++before.experts.size;
        return;
      }
      last->second = stack_.parts.size();
    }
    stack_.parts.push_back(part);
  }

 private:
  FactorStack& stack_;
  std::map<std::pair<const Factor*, int64_t>, size_t> latest_;
};

std::vector<std::vector<Term>> terms_by_expert(const StoredTensor& place,
                                               const ChangeIndex& changes) {
  std::vector<std::vector<Term>> terms(static_cast<size_t>(length_along(place, kExpert)));
  for (const Piece& piece : place.pieces) {
    const Range experts = piece.region[kExpert];
    for (int64_t i = 0; i < experts.size; ++i) {
      if (const Update* update = changes.update(piece.parameter, experts.begin + i)) {
        terms[static_cast<size_t>(origin_along(piece, kExpert) + i * piece.along[kExpert].step)]
            .push_back({&piece, update, factors_expert(*update, experts.begin + i)});
      }
    }
  }
  return terms;
}

void add_products(const std::vector<std::vector<Term>>& terms, LoraModule& module) {
  StackBuilder rows(module.rows);
  StackBuilder columns(module.columns);
  for (int64_t expert = 0; const std::vector<Term>& own : terms) {
    std::vector<std::pair<const Term*, int64_t>> blocks;  // Each with where it starts in the rank.
    int64_t rank = 0;
    for (const Term& term : own) {
      const Factor& factor = term.update->columns;
      auto block = std::ranges::find_if(blocks, [&](const auto& other) {
        return have_same_share(other.first->update->columns, other.first->expert, factor,
                               term.expert);
      });
      if (block == blocks.end()) {
        StackPart part = term.of_columns(factor, expert);
        part.first_rank = std::exchange(rank, rank + factor.rank);
        columns.add(part);
        block = blocks.emplace(blocks.end(), &term, part.first_rank);
      }
      StackPart part = term.of_rows(term.update->rows, expert);
      part.first_rank = block->second;
      part.scale = term.update->scale;
      rows.add(part);
    }
    module.set_rank(std::max(module.rows.rank, rank));
    ++expert;
  }
}

// The lengths are of what lora_B runs along, so a row with none would be rescaled all the same.
void add_lengths(const std::vector<Term>& terms, LoraModule& module) {
  const Slot& slot = *module.slot;
  FactorStack lengths{1, (slot.a_along_rows ? module.columns : module.rows).length, 1};
  for (const Term& term : terms) {
    const std::optional<Magnitudes>& own = term.update->magnitudes;
    if (!own || own->of_columns != slot.a_along_rows) continue;
    lengths.parts.push_back(own->of_columns ? term.of_columns(own->lengths, 0)
                                            : term.of_rows(own->lengths, 0));
  }
  if (lengths.parts.size() != slot.place.pieces.size() || module.rows.experts > 1 ||
      (slot.a_along_rows && terms.size() > 1)) {
    fail(
        "{} is one tensor in the output, and DoRA's magnitudes are for its parts. Merge the "
        "adapter with --lora",
        slot.place.name);
  }
  module.lengths = std::move(lengths);
}

void add_lora_bias(const std::vector<Term>& terms, const Model& model, const ChangeIndex& changes,
                   LoraModule& module, std::set<const Update*>& taken) {
  const bool turned = module.slot->a_along_rows;
  FactorStack bias{1, (turned ? module.columns : module.rows).length, 1};
  for (const Term& term : terms) {
    const size_t matrix = term.piece->parameter;
    const std::optional<size_t> own = model.is_carried()
                                          ? model.find(module_of(model[matrix].name) + ".bias")
                                          : model.bias_of(matrix);
    const Update* update = own ? changes.update(*own) : nullptr;
    if (update == nullptr) continue;
    StackPart part = turned ? term.of_columns(update->rows, 0) : term.of_rows(update->rows, 0);
    part.first_expert = 0;
    part.scale = update->scale;
    bias.parts.push_back(part);
    taken.insert(update);
  }
  if (!bias.parts.empty()) module.lora_bias = std::move(bias);
}

}  // namespace

void LoraModule::set_scale(float scale) {
  rows.scale = scale;
  if (lora_bias) lora_bias->scale = scale;
}

LoraModule compose_module(const Slot& slot, const Model& model, const ChangeIndex& changes,
                          std::set<const Update*>& taken) {
  StoredTensor flat;
  const StoredTensor* place = &slot.place;
  const size_t first = place->pieces.front().parameter;
  // A carried convolution's factors go by its first axis and the rest, not by its parameter's.
  if (const Update* update = changes.update(first); update != nullptr && update->flat) {
    const Dims shape = {update->rows.length, update->columns.length};
    flat = {"", shape, {{first, {{{}, {0, shape[0]}, {0, shape[1]}}}, {0, 0}, {{{}, {0}, {1}}}}}};
    place = &flat;
  }
  const int64_t experts = length_along(*place, kExpert);
  LoraModule module{
      &slot, {experts, length_along(*place, kRow)}, {experts, length_along(*place, kColumn)}};
  const Dims whole = slot.place.declared.value_or(slot.place.shape);
  if (slot.kind == Slot::Kind::kModule && whole.size() > 2) module.kernel = whole;

  const std::vector<std::vector<Term>> terms = terms_by_expert(*place, changes);
  add_products(terms, module);
  if (module.is_empty()) return module;
  bool has_magnitudes = false;
  for (const std::vector<Term>& own : terms) {
    for (const Term& term : own) {
      taken.insert(term.update);
      has_magnitudes |= term.update->magnitudes.has_value();
    }
  }
  if (has_magnitudes) add_lengths(terms.front(), module);
  if (slot.kind == Slot::Kind::kModule) add_lora_bias(terms.front(), model, changes, module, taken);
  module.set_scale(module.rows.parts.front().scale);
  return module;
}

}  // namespace reloom

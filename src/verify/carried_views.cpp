#include "verify/carried_views.h"

#include <algorithm>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include "layouts/carried.h"
#include "models/tensor_names.h"
#include "source/flat.h"

namespace reloom {
namespace {

// Fewer values than these correlate by chance.
constexpr int64_t kLeastMatrix = 64;
constexpr int64_t kLeastSlice = 256;
constexpr int64_t kLeastSide = 8;

std::shared_ptr<const Model> with_parameters(const Model& model,
                                             std::vector<Parameter> parameters) {
  return std::make_shared<Model>(model.model_type(), model.settings(), std::move(parameters));
}

// Adds the pieces whose parameters `renumber` keeps. A live model's tensor may hold several.
template <typename Renumber>
void add_kept_pieces(const Source& source, Renumber renumber, Layout& layout,
                     Container& container) {
  for (const StoredTensor& tensor : source.layout()) {
    StoredTensor kept = tensor;
    kept.pieces.clear();
    for (Piece piece : tensor.pieces) {
      const std::optional<size_t> index = renumber(tensor, piece.parameter);
      if (!index) continue;
      piece.parameter = *index;
      kept.pieces.push_back(piece);
    }
    if (kept.pieces.empty()) continue;
    layout.push_back(std::move(kept));
    for (const std::string& key : tensor.keys()) container.insert(*source.container().find(key));
  }
}

Parameter diagnosed_form(Parameter form) {
  const Dims declared = form.shape;
  const int64_t values = form.values();
  const auto* const leading = std::ranges::find_if(declared, [](int64_t size) { return size > 1; });
  const bool is_stack = declared.size() == 3 && declared[0] > 1 && can_turn(form) &&
                        std::min(declared[1], declared[2]) >= kLeastSide &&
                        declared[1] * declared[2] >= kLeastSlice;
  form.use = Use::kMatrix;
  form.per_expert = is_stack;
  if (is_stack) return form;
  if (values < kLeastMatrix || *leading == values) {
    form.use = Use::kVector;
    form.shape = {values};
    form.size = {1, values, 1};
  } else {
    if (is_embedding_name(form.name) || is_head_name(form.name)) form.use = Use::kEmbedding;
    form.shape = {*leading, values / *leading};
    form.size = {1, form.shape[0], form.shape[1]};
  }
  return form;
}

}  // namespace

bool can_turn(const Parameter& parameter) {
  const Dims& shape = parameter.shape;
  return shape.size() >= 2 && shape[shape.size() - 2] == parameter.size[kRow] &&
         shape.back() == parameter.size[kColumn];
}

std::shared_ptr<const Source> turned_source(const Source& source,
                                            std::span<const size_t> parameters) {
  std::vector<Parameter> all = source.model().parameters();
  std::vector<bool> is_turned(all.size());
  for (const size_t index : parameters) {
    Parameter& parameter = all[index];
    std::swap(parameter.size[kRow], parameter.size[kColumn]);
    std::swap(parameter.shape[parameter.shape.size() - 2], parameter.shape.back());
    is_turned[index] = true;
  }
  Layout layout = source.layout();
  for (StoredTensor& tensor : layout) {
    for (Piece& piece : tensor.pieces) {
      if (!is_turned[piece.parameter]) continue;
      std::swap(piece.region[kRow], piece.region[kColumn]);
      std::swap(piece.along[kRow], piece.along[kColumn]);
    }
  }
  return std::make_shared<Source>(with_parameters(source.model(), std::move(all)),
                                  std::move(layout), source.container(), true);
}

std::vector<Parameter> diagnosed_forms(const Model& model, std::span<const size_t> parameters) {
  std::vector<Parameter> forms;
  std::set<std::pair<std::string, int64_t>> stacks;
  for (const size_t index : parameters) {
    const Parameter& form = forms.emplace_back(diagnosed_form(model[index]));
    if (form.per_expert) stacks.emplace(layer_of(form.name), form.size[kExpert]);
  }
  // Its rows may have moved with the stack's slices, so each is looked for.
  for (Parameter& form : forms) {
    if (form.use == Use::kMatrix && !form.per_expert &&
        stacks.contains({std::string(layer_of(form.name)), form.size[kRow]})) {
      form.use = Use::kRouter;
    }
  }
  return forms;
}

std::shared_ptr<const Source> viewed_source(CheckedReader& reader, std::vector<Parameter> forms) {
  const Source& source = reader.source();
  const std::shared_ptr<const Model> model = with_parameters(source.model(), std::move(forms));
  Layout layout;
  Container container;
  const auto in_view = [&](const StoredTensor& tensor, size_t parameter) -> std::optional<size_t> {
    const Parameter& own = source.model()[parameter];
    const std::optional<size_t> index = model->find(own.name);
    return !tensor.replica && index && (*model)[*index].size == own.size ? index : std::nullopt;
  };
  add_kept_pieces(source, in_view, layout, container);
  const auto pool = std::make_shared<WorkerPool>(reader);
  for (size_t index = 0; index < model->parameters().size(); ++index) {
    const Parameter& form = (*model)[index];
    const size_t own = source.model().index(form.name);
    if (form.size == source.model()[own].size) continue;
    const StoredTensor& tensor =
        layout.emplace_back(carried_tensor(*model, index, form.name + " (reshaped)"));
    container.emplace(tensor.name, reshaped(source, pool, own, tensor.shape));
  }
  return std::make_shared<Source>(model, std::move(layout), std::move(container),
                                  source.is_tolerant());
}

std::shared_ptr<const Source> with_values_of(const Source& source, CheckedReader& view,
                                             std::span<const size_t> parameters) {
  const Model& model = source.model();
  const auto pool = std::make_shared<WorkerPool>(view);
  Layout layout;
  Container container;
  std::vector<bool> is_replaced(model.parameters().size());
  for (const size_t index : parameters) {
    const std::string& name = view.source().model()[index].name;
    const size_t own = model.index(name);
    is_replaced[own] = true;
    const StoredTensor& tensor =
        layout.emplace_back(carried_tensor(model, own, name + " (mended)"));
    container.emplace(tensor.name, reshaped(view.source(), pool, index, model[own].shape));
  }
  const auto unreplaced = [&](const StoredTensor& /*tensor*/, size_t parameter) {
    return is_replaced[parameter] ? std::nullopt : std::optional(parameter);
  };
  add_kept_pieces(source, unreplaced, layout, container);
  return std::make_shared<Source>(std::make_shared<Model>(model), std::move(layout),
                                  std::move(container));
}

}  // namespace reloom

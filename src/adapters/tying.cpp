#include "adapters/tying.h"

#include "base/json.h"
#include "models/config.h"
#include "models/modules/decoder.h"

namespace reloom {
namespace {

void renumber(StoredTensor& tensor, const Model& from, const Model& to) {
  for (Piece& piece : tensor.pieces) {
    if (piece.parameter != Piece::kPadding) piece.parameter = to.index(from[piece.parameter].name);
  }
}

StoredTensor as_other(StoredTensor tensor, size_t from, size_t to) {
  tensor.name += " (tied)";
  std::erase_if(tensor.pieces, [&](const Piece& piece) { return piece.parameter != from; });
  for (Piece& piece : tensor.pieces) piece.parameter = to;
  return tensor;
}

size_t parameter_of(const Update& update) { return update.parameter; }
size_t parameter_of(const Replacement& replacement) {
  return replacement.place.pieces[0].parameter;
}

template <typename Change>
std::optional<Change> change_to(const std::vector<Change>& changes, size_t parameter) {
  for (const Change& change : changes) {
    if (parameter_of(change) == parameter) return change;
  }
  return std::nullopt;
}

bool are_alike(const Update& a, const Update& b) {
  return a.scale == b.scale && have_same_values(a.rows, b.rows) &&
         have_same_values(a.columns, b.columns);
}

bool are_alike(const Replacement& a, const Replacement& b) {
  if (a.values.dtype != b.values.dtype) return false;
  const Chunk& first = a.values.chunks.front();
  const Chunk& second = b.values.chunks.front();
  if (first.blob == second.blob && first.offset == second.offset) return true;
  for (int64_t at = 0; at < first.length; at += kMiB) {
    const int64_t size = std::min(kMiB, first.length - at);
    if (first.blob->read_string(first.offset + at, size) !=
        second.blob->read_string(second.offset + at, size)) {
      return false;
    }
  }
  return true;
}

// Removes the change to the head, and says whether it was the same as the embedding's.
template <typename Change>
bool drop_head(std::vector<Change>& changes, const Model& model) {
  const size_t head = model.head();
  const auto ours = change_to(changes, model.embedding());
  const auto theirs = change_to(changes, head);
  std::erase_if(changes, [&](const Change& change) { return parameter_of(change) == head; });
  return ours && theirs ? are_alike(*ours, *theirs) : !ours && !theirs;
}

}  // namespace

Checkpoint untied(const Checkpoint& tied) {
  Settings settings = tied.model().settings();
  settings.set(kTied, false);
  const auto model = std::make_shared<const Model>(settings);
  Layout layout;
  Container container = tied.source->container();
  for (StoredTensor tensor : tied.source->layout()) {
    renumber(tensor, tied.model(), *model);
    StoredTensor head = as_other(tensor, model->embedding(), model->head());
    if (!head.pieces.empty()) {
      container.emplace(head.name, container.at(tensor.name));
      layout.push_back(std::move(head));
    }
    layout.push_back(std::move(tensor));
  }
  Checkpoint checkpoint = tied;
  checkpoint.source = std::make_shared<Source>(model, std::move(layout), std::move(container));
  checkpoint.config = std::make_shared<Json>(write_config(settings, *tied.config));
  return checkpoint;
}

void spread_over_tie(const Model& model, const AdapterSettings& settings, Changes& changes) {
  const size_t embedding = model.embedding();
  const size_t head = model.head();
  for (const auto& [from, to] : {std::pair{embedding, head}, {head, embedding}}) {
    auto replacement = change_to(changes.replacements, from);
    if (replacement && (replacement->frozen || settings.ensures_tying) &&
        !change_to(changes.replacements, to)) {
      replacement->place = as_other(replacement->place, from, to);
      changes.replacements.push_back(*replacement);
    }
  }
}

std::optional<Changes> retie(Changes changes, const Model& model, const Model& tied) {
  if (!drop_head(changes.updates, model) || !drop_head(changes.replacements, model)) {
    return std::nullopt;
  }
  for (Update& update : changes.updates)
    update.parameter = tied.index(model[update.parameter].name);
  for (Replacement& replacement : changes.replacements) renumber(replacement.place, model, tied);
  return changes;
}

}  // namespace reloom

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
size_t parameter_of(const TrainedRows& rows) { return rows.parameter; }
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
  // DoRA scales an embedding's columns, but a head's rows.
  return !a.magnitudes && !b.magnitudes && a.scale == b.scale && have_same_values(a.rows, b.rows) &&
         have_same_values(a.columns, b.columns);
}

bool are_alike(const TrainedRows& a, const TrainedRows& b) {
  return a.tokens == b.tokens && have_same_values(a.values, b.values);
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

template <typename Change>
bool drop_change(std::vector<Change>& changes, size_t embedding, size_t head) {
  const auto ours = change_to(changes, embedding);
  const auto theirs = change_to(changes, head);
  std::erase_if(changes, [&](const Change& change) { return parameter_of(change) == head; });
  return ours && theirs ? are_alike(*ours, *theirs) : !ours && !theirs;
}

}  // namespace

Checkpoint with_tied_copy(const Checkpoint& tied, const std::shared_ptr<const Model>& model,
                          size_t embedding, size_t head) {
  Layout layout;
  Container container = tied.source->container();
  for (StoredTensor tensor : tied.source->layout()) {
    renumber(tensor, tied.model(), *model);
    StoredTensor copy = as_other(tensor, embedding, head);
    if (!copy.pieces.empty()) {
      for (size_t plane = 0; const std::string& key : copy.keys()) {
        container.emplace(key, container.at(tensor.keys()[plane++]));
      }
      layout.push_back(std::move(copy));
    }
    layout.push_back(std::move(tensor));
  }
  Checkpoint checkpoint = tied;
  checkpoint.source = std::make_shared<Source>(model, std::move(layout), std::move(container));
  return checkpoint;
}

Checkpoint untied(const Checkpoint& tied) {
  Settings settings = tied.model().settings();
  settings.set(kTied, false);
  const auto model = std::make_shared<const Model>(settings);
  Checkpoint checkpoint = with_tied_copy(tied, model, model->embedding(), model->head());
  checkpoint.config = std::make_shared<Json>(write_config(settings, *tied.config));
  return checkpoint;
}

void spread_tokens_over_tie(size_t embedding, size_t head, Changes& changes) {
  std::optional<TrainedRows> rows = change_to(changes.trained_rows, embedding);
  if (!rows || change_to(changes.trained_rows, head)) return;
  rows->parameter = head;
  changes.trained_rows.push_back(std::move(*rows));
}

void spread_over_tie(size_t embedding, size_t head, const AdapterSettings& settings,
                     Changes& changes) {
  spread_tokens_over_tie(embedding, head, changes);
  for (const auto& [from, to] : {std::pair{embedding, head}, {head, embedding}}) {
    auto replacement = change_to(changes.replacements, from);
    if (replacement && (replacement->frozen || settings.ensures_tying) &&
        !change_to(changes.replacements, to)) {
      replacement->place = as_other(replacement->place, from, to);
      changes.replacements.push_back(*replacement);
    }
  }
}

bool drop_head(Changes& changes, size_t embedding, size_t head) {
  return drop_change(changes.updates, embedding, head) &&
         drop_change(changes.trained_rows, embedding, head) &&
         drop_change(changes.replacements, embedding, head);
}

std::optional<Changes> retie(Changes changes, const Model& model, const Model& tied) {
  if (!drop_head(changes, model.embedding(), model.head())) return std::nullopt;
  for (Update& update : changes.updates)
    update.parameter = tied.index(model[update.parameter].name);
  for (TrainedRows& rows : changes.trained_rows)
    rows.parameter = tied.index(model[rows.parameter].name);
  for (Replacement& replacement : changes.replacements) renumber(replacement.place, model, tied);
  return changes;
}

}  // namespace reloom

#include "adapters/merged_source.h"

#include "adapters/merged_tensor.h"
#include "layouts/carried.h"
#include "layouts/resolver.h"
#include "source/replicas.h"

namespace reloom {
namespace {

// Makes a source from another, with some of its values from new tensors.
class Overlay {
 public:
  explicit Overlay(const Source& base) : base_(base) {
    for (const Parameter& parameter : base.model().parameters()) {
      covered_.emplace_back(static_cast<size_t>(parameter.size[kExpert]));
    }
  }

  // The tensor holds whole matrices. They are written out as the ones that they replace would be.
  void add(StoredTensor place, ContainerTensor values) {
    for (const Piece& piece : place.pieces) {
      const Range experts = piece.region[kExpert];
      std::fill_n(covered_[piece.parameter].begin() + experts.begin, experts.size, true);
      const Format& origin = base_.storage(piece.parameter).origin;
      values.computed_from = common_format(values.computed_from.value_or(origin), origin);
    }
    container_.emplace(place.name, std::move(values));
    layout_.push_back(std::move(place));
  }

  // `blob` holds its values in f32.
  void add_computed(StoredTensor place, const BlobPtr& blob) {
    const Dims shape = place.shape;
    add(std::move(place), {DType::kF32, shape, {{Box::whole(shape), blob, 0, blob->size()}}});
  }

  std::shared_ptr<const Source> finish() && {
    check_lost_replicas();
    for (StoredTensor tensor : base_.layout()) {
      for (const Piece& piece : std::exchange(tensor.pieces, {})) keep_uncovered(piece, tensor);
      if (tensor.pieces.empty()) continue;
      for (const std::string& key : tensor.keys()) container_.insert(*base_.container().find(key));
      layout_.push_back(std::move(tensor));
    }
    return std::make_shared<Source>(std::make_shared<Model>(base_.model()), std::move(layout_),
                                    std::move(container_));
  }

 private:
  [[nodiscard]] bool is_covered(const Piece& piece, int64_t expert) const {
    return covered_[piece.parameter][static_cast<size_t>(expert)];
  }

  void keep_uncovered(const Piece& piece, StoredTensor& tensor) const {
    if (piece.parameter == Piece::kPadding) return;
    const Range experts = piece.region[kExpert];
    const Along along = piece.along[kExpert];
    for (int64_t expert = experts.begin; expert < experts.end(); ++expert) {
      if (is_covered(piece, expert)) continue;
      if (expert > experts.begin && !is_covered(piece, expert - 1)) {
        ++tensor.pieces.back().region[kExpert].size;
        continue;
      }
      Piece& part = tensor.pieces.emplace_back(piece);
      part.region[kExpert] = {expert, 1};
      if (expert == experts.begin) continue;
      part.origin[static_cast<size_t>(along.axis)] += (expert - experts.begin) * along.step;
    }
  }

  // Second copies of covered values leave the source, so this is the last chance to compare them.
  void check_lost_replicas() const {
    const auto is_lost = [&](const Fragment& replica) {
      return is_covered(replica.piece, replica.piece.region[kExpert].begin);
    };
    if (std::ranges::none_of(base_.replicas(), is_lost)) return;
    CheckedReader reader(base_);
    const RunOptions options;
    Runner runner(options);
    check_replicas(reader, runner);
  }

  const Source& base_;
  std::vector<std::vector<bool>> covered_;  // By parameter, then expert.
  Layout layout_;
  Container container_;
};

// The one update whose rows are those of the two in turn, if there is one.
std::optional<Update> interleave(const Update& even, const Update& odd) {
  if (even.rows.index_step % 2 != 0 || even.magnitudes) return std::nullopt;
  Update both = even;
  both.rows.length *= 2;
  both.rows.index_step /= 2;
  const bool alternate = both.rows.slice(1, odd.rows.length, 2) == odd.rows &&
                         even.columns == odd.columns && even.experts == odd.experts;
  return alternate ? std::optional(both) : std::nullopt;
}

std::shared_ptr<const Source> with_updates(const std::shared_ptr<const Source>& base,
                                           const std::vector<Update>& updates) {
  const Model& model = base->model();
  std::vector<std::vector<Update>> by_parameter(model.parameters().size());
  for (const Update& update : updates) by_parameter[update.parameter].push_back(update);

  const auto shared = std::make_shared<MergeBase>(base);
  Overlay overlay(*base);
  for (size_t parameter = 0; parameter < by_parameter.size(); ++parameter) {
    std::vector<Update>& own = by_parameter[parameter];
    if (own.empty()) continue;
    if (model.is_carried()) {
      StoredTensor place = carried_tensor(model, parameter, model[parameter].name + " (merged)");
      const BlobPtr blob = own[0].flat
                               ? merged_kernel(shared, std::move(own[0]))
                               : std::make_shared<MergedTensor>(shared, place, std::move(own));
      overlay.add_computed(std::move(place), blob);
      continue;
    }
    const Storage& storage = base->storage(parameter);
    // Each tensor is laid out as the base is, so that a read of it is a plain read of that.
    Rows rows = concatenated(model, {parameter});
    const std::optional<size_t> up = second_of_pair(model, parameter);
    if (storage.interleaved && up && own.size() == 1) {
      std::vector<Update>& others = by_parameter[*up];
      if (const auto both = others.size() == 1 ? interleave(own[0], others[0]) : std::nullopt) {
        rows = alternating(model, parameter, *up);
        own = {*both};
        others.clear();
      }
    }
    const bool rescaled = std::ranges::any_of(
        own, [](const Update& update) { return update.magnitudes.has_value(); });
    StoredTensor place = join_rows(model, model[parameter].name + " (merged)", rows,
                                   {.transposed = storage.transposed && !rescaled});
    place.declared.reset();
    const BlobPtr blob = std::make_shared<MergedTensor>(shared, place, std::move(own));
    overlay.add_computed(std::move(place), blob);
  }
  return std::move(overlay).finish();
}

std::shared_ptr<const Source> with_rows(const std::shared_ptr<const Source>& base,
                                        const std::vector<TrainedRows>& all) {
  const auto shared = std::make_shared<MergeBase>(base);
  Overlay overlay(*base);
  for (const TrainedRows& rows : all) {
    const std::string name = base->model()[rows.parameter].name + " (trained tokens)";
    overlay.add_computed(carried_tensor(base->model(), rows.parameter, name),
                         with_trained_rows(shared, rows));
  }
  return std::move(overlay).finish();
}

}  // namespace

bool is_changed(const Source& merged, const Source& base, const std::string& name, int64_t expert) {
  if (base.model()[base.model().index(name)].values() == 0) return false;
  // An adapter's tensors hold whole matrices, so the first fragment tells.
  const auto blob_in = [&](const Source& source) {
    return &source.fragments(source.model().index(name), expert).front().stored().blob();
  };
  return blob_in(merged) != blob_in(base);
}

bool changes_quantized_weights(const Checkpoint& checkpoint) {
  if (!checkpoint.unmerged) return false;
  for (size_t index = 0; const Parameter& parameter : checkpoint.model().parameters()) {
    if (!checkpoint.unmerged->storage(index++).origin.codec) continue;
    for (int64_t expert = 0; expert < parameter.size[kExpert]; ++expert) {
      if (is_changed(*checkpoint.source, *checkpoint.unmerged, parameter.name, expert)) return true;
    }
  }
  return false;
}

std::shared_ptr<const Source> merged_source(std::shared_ptr<const Source> base,
                                            const Changes& changes) {
  if (!changes.replacements.empty()) {
    Overlay overlay(*base);
    for (const Replacement& replacement : changes.replacements) {
      overlay.add(replacement.place, replacement.values);
    }
    base = std::move(overlay).finish();
  }
  if (!changes.trained_rows.empty()) base = with_rows(base, changes.trained_rows);
  return changes.updates.empty() ? base : with_updates(base, changes.updates);
}

}  // namespace reloom

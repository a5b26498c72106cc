#include "adapters/change_index.h"

namespace reloom {
namespace {

template <typename Map>
typename Map::mapped_type found_or_null(const Map& map, const typename Map::key_type& key) {
  const auto found = map.find(key);
  return found == map.end() ? nullptr : found->second;
}

}  // namespace

ChangeIndex::ChangeIndex(const Changes& changes) {
  for (const Update& update : changes.updates) {
    for (int64_t expert = update.experts.begin; expert < update.experts.end(); ++expert) {
      updates_[{update.parameter, expert}] = &update;
    }
  }
  for (const Replacement& replacement : changes.replacements) {
    for (const Piece& piece : replacement.place.pieces) {
      const Range experts = piece.region[kExpert];
      for (int64_t expert = experts.begin; expert < experts.end(); ++expert) {
        replacements_[{piece.parameter, expert}] = &replacement;
      }
    }
  }
  for (const TrainedRows& rows : changes.trained_rows) trained_rows_[rows.parameter] = &rows;
}

const Update* ChangeIndex::update(size_t parameter, int64_t expert) const {
  return found_or_null(updates_, {parameter, expert});
}

const Replacement* ChangeIndex::replacement(size_t parameter, int64_t expert) const {
  return found_or_null(replacements_, {parameter, expert});
}

const TrainedRows* ChangeIndex::trained_rows(size_t parameter) const {
  return found_or_null(trained_rows_, parameter);
}

bool is_copy_of_base(const Replacement& replacement) {
  const Piece& piece = replacement.place.pieces.front();
  return replacement.frozen && piece.along[kColumn].axis != Along::kNowhere;
}

}  // namespace reloom

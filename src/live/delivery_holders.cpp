#include "live/delivery_holders.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "live/delivery_boxes.h"
#include "plan/peaks.h"

namespace reloom {
namespace {

auto region_key(const Fragment* fragment) {
  const auto& [experts, rows, columns] = fragment->piece.region;
  return std::tuple(fragment->piece.parameter, experts.begin, rows.begin, columns.begin, rows.size,
                    columns.size);
}

void sort_distinct(std::vector<int>& ranks) {
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
}

// With the places between its values, so that gate and up in turns have the same bounds.
Box bounds_of(const Piece& piece) {
  Box box{piece.origin, piece.origin};
  std::fill_n(&box.shape[0], box.shape.size(), 1);
  for (const Axis axis : kAxes) {
    const auto [along, step] = piece.along[axis];
    if (along == Along::kNowhere) continue;
    const auto stored = static_cast<size_t>(along);
    box.origin[stored] -= box.origin[stored] % step;
    box.shape[stored] = piece.region[axis].size * step;
  }
  return box;
}

// The least that a plot can be along each axis.
Dims grain_of(const OutputTensor& first) {
  Dims grain = first.stored->shape;
  std::fill_n(&grain[0], grain.size(), 1);
  if (first.encodes) {
    grain[grain.size() - 2] = first.stored->codec->block().rows;
    grain.back() = first.stored->codec->block().columns;
  }
  return grain;
}

Box on_grain(Box box, const Dims& grain, const Dims& shape) {
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t end = round_up(box.origin[axis] + box.shape[axis], grain[axis]);
    box.origin[axis] -= box.origin[axis] % grain[axis];
    box.shape[axis] = std::min(end, shape[axis]) - box.origin[axis];
  }
  return box;
}

// Into bands that each lie in one matrix, if the weight is encoded.
std::vector<Box> bands_of(const OutputTensor& first, DType dtype, const Box& box, int64_t limit) {
  if (!first.encodes) return cut_into_bands({first.stored, dtype}, box, limit);
  const auto [rows, columns] = matrix_size(box.shape);
  const size_t row_axis = box.shape.size() - 2;
  const int64_t unit = first.stored->codec->block().rows;
  const int64_t step = std::max(limit / (columns * size_of(dtype)) / unit * unit, unit);
  std::vector<Box> bands;
  for (int64_t matrix = 0; matrix < volume(box.shape) / (rows * columns); ++matrix) {
    Box band = matrix_box(box.shape, matrix);
    for (size_t axis = 0; axis < box.shape.size(); ++axis) band.origin[axis] += box.origin[axis];
    for (int64_t row = 0; row < rows; row += step) {
      band.origin[row_axis] = box.origin[row_axis] + row;
      band.shape[row_axis] = std::min(step, rows - row);
      bands.push_back(band);
    }
  }
  return bands;
}

}  // namespace

Holders::Holders(const Delivery& delivery, std::vector<std::vector<int>> ranks)
    : delivery_(delivery), ranks_(std::move(ranks)) {
  const size_t shards = delivery.exchange() != nullptr ? delivery.exchange()->shard_count() : 1;
  if (ranks_.size() != shards) fail("there are {} shards, not {}", shards, ranks_.size());
  for (std::vector<int>& each : ranks_) {
    sort_distinct(each);
    if (each.empty() || each.front() < 0) fail("each shard needs a rank that holds it");
    everyone_.insert(everyone_.end(), each.begin(), each.end());
  }
  sort_distinct(everyone_);
  for (const Fragment& replica : delivery.source().replicas()) replicas_.push_back(&replica);
  std::ranges::stable_sort(replicas_, {}, region_key);
}

std::vector<Holders::Stake> Holders::stakes_in(const StoredTensor& stored, const Box& box) const {
  std::vector<Stake> stakes;
  for (const Piece& piece : stored.pieces_in(box)) {
    if (piece.parameter == Piece::kPadding) continue;
    const Range experts = piece.region[kExpert];
    for (int64_t expert = experts.begin; expert < experts.end(); ++expert) {
      for (const Fragment& fragment : delivery_.source().fragments(piece.parameter, expert)) {
        const std::optional<Piece> part = piece.within(fragment.piece.region);
        if (!part) continue;
        const int64_t count = part->region[kRow].size * part->region[kColumn].size;
        stakes.push_back({bounds_of(*part), &fragment, count});
      }
    }
  }
  return stakes;
}

std::vector<const Fragment*> Holders::twins_of(const Fragment& fragment) const {
  std::vector twins = {&fragment};
  const auto key = region_key(&fragment);
  for (auto next = std::ranges::lower_bound(replicas_, key, {}, region_key);
       next != replicas_.end() && region_key(*next) == key; ++next) {
    const Fragment* replica = *next;
    if (replica->values->dtype() == fragment.values->dtype() && replica->shift == fragment.shift) {
      twins.push_back(replica);
    }
  }
  return twins;
}

const std::vector<int>& Holders::ranks_of(const Fragment& fragment) const {
  return ranks_[Exchange::shard_of(fragment)];
}

std::vector<int> Holders::ranks_with(const Fragment& fragment) const {
  std::vector<int> ranks;
  for (const Fragment* twin : twins_of(fragment)) {
    ranks.insert(ranks.end(), ranks_of(*twin).begin(), ranks_of(*twin).end());
  }
  sort_distinct(ranks);
  return ranks;
}

Holders::Plot Holders::plot_of(const StoredTensor& stored, const Box& box) const {
  std::map<int, int64_t> held;
  int64_t all = 0;
  int64_t most = 0;
  for (const Stake& stake : stakes_in(stored, box)) {
    all += stake.count;
    for (const int rank : ranks_with(*stake.fragment)) {
      most = std::max(most, held[rank] += stake.count);
    }
  }
  Plot plot{box, all == 0 ? everyone_ : std::vector<int>(), most < all};
  for (const auto& [rank, count] : held) {
    if (count == most) plot.ranks.push_back(rank);
  }
  return plot;
}

std::vector<Holders::Plot> Holders::fine_plots(const ServedWeight& weight,
                                               int64_t most_bytes) const {
  const OutputTensor& first = delivery_.arrangement().tensors()[weight.first];
  const StoredTensor& stored = *first.stored;
  const Box whole = Box::whole(stored.shape);
  std::vector<Plot> plots;
  if (!weight.values) {
    for (const Box& band : cut_into_bands(first, whole, most_bytes)) {
      plots.push_back({band, everyone_});
    }
    return plots;
  }
  // A label stands for a set of ranks, so that neighbours which the same ranks hold are joined.
  std::map<std::vector<int>, size_t> labels;
  std::vector<const std::vector<int>*> labelled;
  std::vector<LabelledBox> boxes;
  if (delivery_.exchange() != nullptr) {
    const Dims grain = grain_of(first);
    for (const Stake& stake : stakes_in(stored, whole)) {
      const auto [label, is_new] = labels.try_emplace(ranks_with(*stake.fragment), labels.size());
      if (is_new) labelled.push_back(&label->first);
      boxes.push_back({on_grain(stake.box, grain, stored.shape), label->second});
    }
  }
  for (const auto& [box, sets] : overlay(stored.shape, boxes)) {
    for (const Box& band : bands_of(first, weight.values->dtype, box, most_bytes)) {
      plots.push_back(sets.size() > 1 ? plot_of(stored, band)
                                      : Plot{band, sets.empty() ? everyone_ : *labelled[sets[0]]});
    }
  }
  return plots;
}

std::vector<Holders::Plot> Holders::plots(const ServedWeight& weight, int64_t most_bytes) const {
  const OutputTensor& first = delivery_.arrangement().tensors()[weight.first];
  if (volume(first.stored->shape) == 0) return {};
  std::vector<Plot> plots = fine_plots(weight, most_bytes);
  const auto is_served_as_boxes = [&](const Plot& plot) {
    for (size_t plane = 0; plane < weight.count; ++plane) {
      if (!delivery_.served_box(weight.first + plane, plot.box)) return false;
    }
    return true;
  };
  if (std::ranges::all_of(plots, is_served_as_boxes)) return plots;
  // As with a convolution, whose columns are several axes to the engine.
  const Box whole = Box::whole(first.stored->shape);
  const bool is_live = weight.values && delivery_.exchange() != nullptr;
  const auto plot_at = [&](const Box& box) {
    return is_live ? plot_of(*first.stored, box) : Plot{box, everyone_};
  };
  plots.clear();
  if (first.encodes) {
    for (const Box& matrix : bands_of(first, DType::kU8, whole, Block::kAll)) {
      plots.push_back(plot_at(matrix));
    }
  } else {
    plots.push_back(plot_at(whole));
  }
  return plots;
}

std::vector<Supply> Holders::supplies(const OutputTensor& values, const Box& box, int rank,
                                      size_t turn) const {
  const auto is_own = [&](const std::vector<int>& ranks) {
    return std::ranges::binary_search(ranks, rank);
  };
  const auto nearest = [&](const Fragment& fragment) -> const Fragment& {
    const std::vector<const Fragment*> twins = twins_of(fragment);
    for (const Fragment* twin : twins) {
      if (is_own(ranks_of(*twin))) return *twin;
    }
    return *twins[turn % twins.size()];
  };
  std::vector<Supply> supplies;
  for (Message& message : delivery_.exchange()->messages_into(values, box, box, nearest)) {
    const std::vector<int>& ranks = ranks_[message.shard];
    const int supplier = is_own(ranks) ? rank : ranks[turn % ranks.size()];
    supplies.push_back({supplier, std::move(message)});
  }
  return supplies;
}

}  // namespace reloom

#include "patches/series_source.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "base/runner.h"
#include "base/text.h"
#include "checkpoint/calibration.h"
#include "patches/series_forms.h"
#include "source/flat.h"

namespace reloom {
namespace {

using Kind = Series::Kind;

void gather_cells(Worker& worker, const Parameter& parameter, const HeldSeries& held, Range bytes,
                  std::byte* to) {
  const Grid& grid = held.coded->planes[held.plane].grid;
  const int64_t line_bytes = grid.line_bytes();
  const int64_t lines = ceil_div(parameter.size[kRow], grid.block.rows);
  worker.requests.clear();
  for (int64_t at = bytes.begin / line_bytes; at * line_bytes < bytes.end();) {
    const int64_t count = std::min(lines - at % lines, bytes.end() / line_bytes - at);
    Region region = parameter.whole();
    region[kExpert] = {at / lines, 1};
    region[kRow] = intersect(region[kRow], {at % lines * grid.block.rows, count * grid.block.rows});
    worker.requests.push_back({held.parameter,
                               region,
                               to + (at * line_bytes - bytes.begin),
                               {0, line_bytes, 1},
                               DType::kU8,
                               held.plane});
    at += count;
  }
  worker.gatherer.gather(worker.requests);
}

// Those of the source that no series holds.
std::vector<std::string> unlisted(const Source& source, const Catalog& catalog, bool calibration) {
  std::set<std::string_view> listed;
  std::set<std::string_view> as_stored;  // A plane is also of what shares a tensor with these.
  for (const Series& series : catalog.series) {
    if (series.kind == Kind::kPlane) as_stored.insert(series.name);
    if ((series.kind == Kind::kCalibration) == calibration) listed.insert(series.name);
  }
  const Model& model = source.model();
  for (const StoredTensor& tensor : source.layout()) {
    const size_t first = tensor.pieces.front().parameter;
    if (first == Piece::kPadding || !as_stored.contains(model[first].name)) continue;
    for (const Piece& piece : tensor.pieces) {
      if (piece.parameter != Piece::kPadding) listed.insert(model[piece.parameter].name);
    }
  }
  std::vector<std::string> names;
  for (const Parameter& parameter : model.parameters()) {
    if (parameter.values() == 0 || listed.contains(parameter.name)) continue;
    if (!parameter.original) names.push_back(parameter.name);
  }
  return names;
}

}  // namespace

SeriesSource::SeriesSource(const Checkpoint& checkpoint)
    : name_(checkpoint.path.empty() ? "the model in memory" : checkpoint.path.string()),
      weights_(checkpoint.source) {
  checkpoint.source->require_flawless();
  if (checkpoint.calibration.empty()) return;
  calibration_ = std::make_unique<MergeBase>(calibration_source(checkpoint));
}

bool SeriesSource::repeats_original(size_t parameter, const Runner& runner) {
  const std::optional<size_t> original = weights().model()[parameter].original;
  if (!original || is_quantized(weights(), parameter) || is_quantized(weights(), *original)) {
    return false;
  }
  const Series series = values_series(weights(), parameter);
  const DType dtype = reading_dtype(weights(), parameter);
  if (reading_dtype(weights(), *original) != dtype) return false;
  Buffer buffer;
  std::byte* const pages = buffer.reserve(2 * series.page);
  for (int64_t page = 0; page < series.pages(); ++page) {
    runner.poll();
    const Range bytes = series.page_range(page);
    read({.parameter = parameter, .dtype = dtype}, bytes, pages);
    read({.parameter = *original, .dtype = dtype}, bytes, pages + bytes.size);
    if (std::memcmp(pages, pages + bytes.size, static_cast<size_t>(bytes.size)) != 0) return false;
  }
  return true;
}

Catalog SeriesSource::catalog(const Runner& runner) {
  const Model& model = weights().model();
  Catalog catalog{model.model_type(), model.is_carried(), {}};
  std::set<const CodedTensor*> stored;
  for (size_t index = 0; index < model.parameters().size(); ++index) {
    if (model[index].values() == 0 || repeats_original(index, runner)) continue;
    if (!is_all_coded(weights(), index)) {
      catalog.series.push_back(values_series(weights(), index));
    } else if (has_own_cells(weights(), index)) {
      const CodedTensor& coded = *weights().fragments(index, 0).front().coded;
      for (size_t plane = 0; plane < coded.planes.size(); ++plane) {
        catalog.series.push_back(cells_series(model[index], coded, plane));
      }
    } else {
      for (const CodedTensor* coded : coded_tensors(weights(), index)) {
        if (!stored.insert(coded).second) continue;
        for (size_t plane = 0; plane < coded->planes.size(); ++plane) {
          catalog.series.push_back(plane_series(model, *coded, plane));
        }
      }
    }
  }
  if (!calibration_ || !catalog.is_quantized()) return catalog;
  const Source& scales = calibration_->source();
  for (size_t index = 0; index < scales.model().parameters().size(); ++index) {
    if (scales.model()[index].values() == 0) continue;
    catalog.series.emplace_back(values_series(scales, index)).kind = Kind::kCalibration;
  }
  return catalog;
}

HeldSeries SeriesSource::hold(const Series& series, bool quantized, std::string_view owner) const {
  const MergeBase* base = series.kind == Kind::kCalibration ? calibration_.get() : &weights_;
  const auto index = base == nullptr ? std::nullopt : base->source().model().find(series.name);
  if (!index) fail("{} has {}, which {} lacks", owner, series.name, name_);
  const Source& source = base->source();
  const Parameter& parameter = source.model()[*index];
  if (series.shape != to_string(parameter.shape) || parameter.values() == 0) {
    fail("{} has the shape {} in {}, but {} in {}", series.name, to_string(parameter.shape), name_,
         series.shape, owner);
  }
  const Storage& storage = source.storage(*index);
  HeldSeries held{.kind = series.kind, .parameter = *index};
  if (series.is_coded()) {
    held.plane = static_cast<size_t>(series.plane);
    held.coded = find_coded(source, *index, series);
    if (held.coded != nullptr) return held;
    fail(
        "{} holds {} as {}, but {} as {}. A patch changes codes only where both hold them alike; "
        "convert one --like the other, or decode the newer with --quant none",
        name_, series.name, describe_holding(source, *index, series), owner, series.form);
  }
  const std::optional<DType> dtype = find_dtype(&DTypeInfo::name, series.form);
  const bool converts = dtype && is_weight_dtype(*dtype) && !is_opaque(source, *index);
  if ((!converts && dtype != reading_dtype(source, *index)) ||
      (quantized && is_quantized(source, *index))) {
    fail("{} holds {} as {}, but {} as {}, and a patch cannot change that", name_, series.name,
         storage.origin.name(), owner, series.form);
  }
  held.dtype = dtype.value_or(held.dtype);
  if (series.width != size_of(held.dtype) || series.bytes != parameter.values() * series.width) {
    fail("{} is damaged: it has the wrong size for {}", owner, series.name);
  }
  held.strided = storage.transposed || storage.column_major;
  return held;
}

std::vector<std::optional<HeldSeries>> SeriesSource::find(const Catalog& catalog,
                                                          std::string_view owner) const {
  const Model& model = weights().model();
  if (catalog.carried != model.is_carried()) {
    fail("{} is of a {} model that is {}, and {} is {}. Give --carry for both, or for neither",
         owner, catalog.model_type, catalog.carried ? "carried" : "opened by its family", name_,
         model.is_carried() ? "carried" : "not");
  }
  const bool quantized = catalog.is_quantized();
  const bool lacks_mtp = model.layers(Tower::kMtp) == 0;
  std::vector<std::optional<HeldSeries>> all;
  for (const Series& series : catalog.series) {
    all.push_back(series.mtp && lacks_mtp ? std::nullopt
                                          : std::optional(hold(series, quantized, owner)));
  }
  std::vector<std::string> names = unlisted(weights(), catalog, false);
  if (names.empty() && quantized && calibration_) {
    names = unlisted(calibration_->source(), catalog, true);
  }
  if (!names.empty()) fail("{} has {}, which {} lacks", name_, list_some(names), owner);
  return all;
}

void SeriesSource::read(const HeldSeries& held, Range bytes, std::byte* to) {
  MergeBase& base = held.kind == Kind::kCalibration ? *calibration_ : weights_;
  const Model& model = base.source().model();
  base.gather([&](Worker& worker) {
    if (held.kind == Kind::kCells) {
      gather_cells(worker, model[held.parameter], held, bytes, to);
    } else if (held.kind == Kind::kPlane) {
      const SourceChunk& chunk = *held.coded->planes[held.plane].chunk;
      worker.gatherer.read(chunk, chunk.payload().offset + bytes.begin,
                           {to, static_cast<size_t>(bytes.size)});
    } else {
      const int64_t each = size_of(held.dtype);
      gather_flat(worker, model, held.parameter, {bytes.begin / each, bytes.size / each},
                  held.dtype, to);
    }
  });
}

void SeriesSource::settle(const Runner& runner) {
  weights_.settle(&runner);
  if (calibration_) calibration_->settle(&runner);
}

}  // namespace reloom

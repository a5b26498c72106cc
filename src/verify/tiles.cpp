#include "verify/tiles.h"
#include "layouts/resolver.h"
#include "source/flat.h"

namespace reloom {
namespace {

// Two of these and a gatherer's slab share a core's own cache.
constexpr int64_t kCachedBytes = 256 * kKiB;

// The axis that tiles are cut along.
Axis outer_axis(const Tile& tile) { return tile.transposed ? kColumn : kRow; }

int64_t line_bytes(const Tile& tile) {
  return tile.bytes() / tile.region[kExpert].size / tile.region[outer_axis(tile)].size;
}

int64_t lines_within(int64_t bytes, const Tile& tile) {
  return std::clamp<int64_t>(bytes / line_bytes(tile), 1, tile.region[outer_axis(tile)].size);
}

Range part_of(const Range& range, int64_t number, int64_t size) {
  return intersect(range, {range.begin + number * size, size});
}

// The tile of whole parameters, in the arrangement that costs least.
Tile arrange(const std::array<const Source*, 2>& sources, std::span<const ParameterPair> pairs,
             size_t pair, std::optional<size_t> partner) {
  Tile tile{.ways = partner ? 2U : 1U,
            .pair = {pair, partner.value_or(pair)},
            .region = sources[0]->model()[pairs[pair].first].whole(),
            .packed = true};
  std::array<bool, 2> transposed{};
  std::optional<size_t> column_major;
  for (size_t side = 0; side < 2; ++side) {
    for (size_t way = 0; way < tile.ways; ++way) {
      const ParameterPair& both = pairs[tile.pair[way]];
      tile.parameter[side][way] = side == 0 ? both.first : both.second;
      const Storage& storage = sources[side]->storage(tile.parameter[side][way]);
      if (exact_dtype(storage.encoding) != DType::kBF16) tile.dtype = DType::kF32;
      tile.packed &= is_packed(storage.encoding);
      transposed[side] |= storage.transposed;
      if (storage.column_major) column_major = side;
    }
  }
  tile.transposed = transposed[0] && transposed[1];
  if (transposed[0] != transposed[1]) tile.turned = transposed[0] ? 0 : 1;
  if (!transposed[0] && !transposed[1]) tile.turned = column_major;
  return tile;
}

std::vector<ParameterPair> readable_parameters(const Source& source) {
  std::vector<ParameterPair> pairs;
  for (size_t index = 0; index < source.model().parameters().size(); ++index) {
    if (source.flaws(index).missing.empty() && !is_opaque(source, index))
      pairs.push_back({index, index});
  }
  return pairs;
}

}  // namespace

int64_t Tile::bytes() const {
  return static_cast<int64_t>(ways) * region[kExpert].size * region[kRow].size *
         region[kColumn].size * size_of(dtype);
}

std::vector<Tile> Tile::bands() const {
  if (!turned) return {*this};
  const int64_t rows = lines_within(kCachedBytes, *this);
  std::vector<Tile> bands(static_cast<size_t>(ceil_div(region[kRow].size, rows)), *this);
  for (int64_t number = 0; Tile & band : bands) {
    band.region[kRow] = part_of(region[kRow], number++, rows);
  }
  return bands;
}

std::vector<Stretch> Tile::stretches() const {
  std::vector<Stretch> stretches;
  for (int64_t expert = region[kExpert].begin; expert < region[kExpert].end(); ++expert) {
    const Region part = {{{expert, 1}, region[kRow], region[kColumn]}};
    if (transposed) {
      stretches.push_back({part, {0, ways - 1}});
    } else {
      for (size_t way = 0; way < ways; ++way) stretches.push_back({part, {way, way}});
    }
  }
  return stretches;
}

LoadedTile::LoadedTile(const Tile& tile, size_t side, Gatherer& gatherer, Buffer& buffer,
                       size_t plane)
    : region_(tile.region), dtype_(plane == kValues ? tile.dtype : DType::kU8) {
  const auto ways = static_cast<int64_t>(tile.ways);
  const int64_t rows = region_[kRow].size;
  const int64_t columns =
      plane == kValues ? region_[kColumn].size : packed_bytes(plane, region_[kColumn].size);
  const int64_t matrix = ways * rows * columns;
  if (tile.transposed) {
    strides_ = {matrix, ways, ways * rows};
    way_stride_ = 1;
  } else if (plane == kValues) {
    strides_ = {matrix, columns, 1};
    way_stride_ = rows * columns;
  } else {
    // Codes and scales are only compared as bytes, so their rows can alternate as they are stored.
    strides_ = {matrix, ways * columns, 1};
    way_stride_ = columns;
  }
  const int64_t size = region_[kExpert].size * matrix * size_of(dtype_);
  std::byte* data = buffer.reserve(size);
  bytes_ = {data, static_cast<size_t>(size)};
  std::array<Request, 2> requests{};
  for (size_t way = 0; way < tile.ways; ++way) {
    std::byte* to = data + static_cast<int64_t>(way) * way_stride_ * size_of(dtype_);
    requests[way] = {tile.parameter[side][way], region_, to, strides_, dtype_, plane};
  }
  gatherer.gather(std::span(requests).first(tile.ways));
}

Values LoadedTile::values(const Stretch& stretch) const {
  int64_t first = static_cast<int64_t>(stretch.way[0]) * way_stride_;
  int64_t count = stretch.way[0] == stretch.way[1] ? 1 : 2;
  for (const Axis axis : kAxes) {
    first += (stretch.region[axis].begin - region_[axis].begin) * strides_[axis];
    count *= stretch.region[axis].size;
  }
  return {bytes_.data() + first * size_of(dtype_), count, dtype_};
}

void visit_sides(const Tile& tile, const Workers& workers,
                 const std::function<void(const Stretch&, const Sides&)>& visit) {
  // One side is held while the other passes by. Whichever it is, only one buffer grows large.
  const size_t held_side = tile.turned.value_or(0);
  const size_t passing_side = 1 - held_side;
  const LoadedTile held(tile, held_side, workers[held_side]->gatherer, workers[0]->buffer);
  for (const Tile& band : tile.bands()) {
    const LoadedTile passing(band, passing_side, workers[passing_side]->gatherer,
                             workers[1]->buffer);
    for (const Stretch& stretch : band.stretches()) {
      Sides sides;
      sides[held_side] = held.values(stretch);
      sides[passing_side] = passing.values(stretch);
      visit(stretch, sides);
    }
  }
}

Tiling::Tiling(const Source& first, const Source& second, std::span<const ParameterPair> pairs,
               int64_t memory) {
  const Model& model = first.model();
  std::vector<std::optional<size_t>> pair_of(model.parameters().size());
  for (size_t pair = 0; pair < pairs.size(); ++pair) pair_of[pairs[pair].first] = pair;
  const auto partner_of = [&](const ParameterPair& pair) -> std::optional<size_t> {
    const bool interleaved =
        first.storage(pair.first).interleaved || second.storage(pair.second).interleaved;
    const std::optional<size_t> up = interleaved ? second_of_pair(model, pair.first) : std::nullopt;
    return up ? pair_of[*up] : std::nullopt;
  };
  std::vector<bool> is_partner(pairs.size());
  for (const ParameterPair& pair : pairs) {
    if (const std::optional<size_t> partner = partner_of(pair)) is_partner[*partner] = true;
  }
  for (size_t pair = 0; pair < pairs.size(); ++pair) {
    if (is_partner[pair]) continue;
    add(arrange({&first, &second}, pairs, pair, partner_of(pairs[pair])), memory);
  }
}

Tiling::Tiling(const Source& first, const Source& second, const ParameterPair& pair, int64_t expert,
               int64_t memory) {
  Tile whole = arrange({&first, &second}, {&pair, 1}, 0, std::nullopt);
  whole.region[kExpert] = {expert, 1};
  add(whole, memory);
}

Tiling::Tiling(const Source& source, int64_t memory)
    : Tiling(source, source, readable_parameters(source), memory) {}

void Tiling::add(const Tile& whole, int64_t memory) {
  if (whole.bytes() == 0) return;
  const int64_t cached = std::min(kCachedBytes, memory / 8);
  const int64_t experts = whole.region[kExpert].size;
  const Series series{whole, std::clamp<int64_t>(cached / (whole.bytes() / experts), 1, experts),
                      lines_within(whole.turned ? memory / 5 : cached, whole), count_};
  series_.push_back(series);
  count_ += static_cast<size_t>(ceil_div(experts, series.experts) *
                                ceil_div(whole.region[outer_axis(whole)].size, series.lines));
  const Tile largest = tile(series.first);
  tile_bytes_ = std::max(tile_bytes_, largest.bytes());
  band_bytes_ = std::max(band_bytes_, largest.bands().front().bytes());
}

Tile Tiling::tile(size_t number) const {
  const Series& series = *std::prev(std::ranges::upper_bound(series_, number, {}, &Series::first));
  Tile tile = series.whole;
  Range& lines = tile.region[outer_axis(tile)];
  const int64_t cuts = ceil_div(lines.size, series.lines);
  const auto within = static_cast<int64_t>(number - series.first);
  tile.region[kExpert] = part_of(tile.region[kExpert], within / cuts, series.experts);
  lines = part_of(lines, within % cuts, series.lines);
  return tile;
}

void Tiling::for_each(Runner& runner, int workers,
                      const std::function<void(const Tile&, size_t)>& visit) const {
  for (const Series& series : series_) runner.expect(series.whole.bytes());
  runner.for_each(count_, workers, [&](size_t number, size_t worker) {
    const Tile current = tile(number);
    visit(current, worker);
    runner.advance(current.bytes());
  });
}

void Tiling::scan(CheckedReader& reader, Runner& runner,
                  const std::function<void(const Tile&, const LoadedTile&)>& visit) const {
  const int count = runner.workers_for(tile_bytes_ + Gatherer::kScratch);
  std::vector<Worker> workers = make_workers(count, reader);
  for_each(runner, count, [&](const Tile& tile, size_t worker) {
    visit(tile, LoadedTile(tile, 0, workers[worker].gatherer, workers[worker].buffer));
  });
  reader.settle(&runner);
}

}  // namespace reloom

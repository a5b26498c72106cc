#include "verify/compare.h"

#include <cmath>
#include <cstring>

#include "plan/gatherer.h"

namespace reloom {
namespace {

// A region of one parameter, or of a gate and its up, which lie side by side in some layouts.
struct Tile {
  size_t pair = 0;
  std::optional<size_t> partner;
  Region region;
  bool transposed = false;
  bool packed = false;  // On both sides, so equal bytes settle it with no decoding.
  DType dtype = DType::kBF16;

  [[nodiscard]] int64_t ways() const { return partner ? 2 : 1; }
  [[nodiscard]] int64_t values() const {
    return ways() * region[kExpert].size * region[kRow].size * region[kColumn].size;
  }
};

class Comparer {
 public:
  Comparer(CheckedReader& first, CheckedReader& second, std::span<const ParameterPair> pairs)
      : first_(first), second_(second), pairs_(pairs), differences_(pairs.size()) {}

  std::vector<Difference> run(Runner& runner) && {
    std::vector<std::optional<size_t>> pair_of(first_.source().model().parameters().size());
    for (size_t pair = 0; pair < pairs_.size(); ++pair) pair_of[pairs_[pair].first] = pair;
    std::vector<bool> taken(pairs_.size());
    for (size_t pair = 0; pair < pairs_.size(); ++pair) {
      if (taken[pair]) continue;
      const std::optional<size_t> partner = partner_of(pair, pair_of);
      if (partner) taken[*partner] = true;
      add_tiles(pair, partner, runner.memory());
    }
    int64_t largest = 0;
    for (const Tile& tile : tiles_) {
      largest = std::max(largest, tile.values() * size_of(tile.dtype));
      runner.expect(tile.values() * size_of(tile.dtype));
    }
    const int count = runner.workers_for(2 * (largest + Gatherer::kScratch));
    std::vector<Worker> firsts = make_workers(count, first_);
    std::vector<Worker> seconds = make_workers(count, second_);
    runner.for_each(tiles_.size(), count, [&](size_t index, size_t worker) {
      compare(tiles_[index], firsts[worker], seconds[worker]);
      runner.advance(tiles_[index].values() * size_of(tiles_[index].dtype));
    });
    first_.settle();
    second_.settle();
    return std::move(differences_);
  }

 private:
  [[nodiscard]] std::array<Storage, 2> storage_of(size_t pair) const {
    return {first_.source().storage(pairs_[pair].first),
            second_.source().storage(pairs_[pair].second)};
  }

  [[nodiscard]] std::optional<size_t> partner_of(
      size_t pair, std::span<const std::optional<size_t>> pair_of) const {
    const Model& model = first_.source().model();
    const Role& role = model[pairs_[pair].first].role;
    const auto [a, b] = storage_of(pair);
    if (role.kind != Kind::kExpertGate || !(a.interleaved || b.interleaved)) return std::nullopt;
    return pair_of[model.index(role.with(Kind::kExpertUp))];
  }

  void add_tiles(size_t pair, std::optional<size_t> partner, int64_t memory) {
    const Parameter& parameter = first_.source().model()[pairs_[pair].first];
    const auto [a, b] = storage_of(pair);
    Encoding encoding = common_encoding(a.encoding, b.encoding);
    for (const Storage& other : storage_of(partner.value_or(pair))) {
      encoding = common_encoding(encoding, other.encoding);
    }
    Tile tile{pair,
              partner,
              parameter.whole(),
              a.transposed || b.transposed,
              is_quantized(encoding),
              exact_dtype(encoding)};
    // Small enough to stay in the cache, unless one side is transposed and so best read whole.
    const int64_t limit =
        a.transposed == b.transposed ? std::min(kMiB / 2, memory / 8) : memory / 5;
    const Axis outer = tile.transposed ? kColumn : kRow;
    tile.region[kExpert].size = tile.region[outer].size = 1;
    const int64_t line_bytes = tile.values() * size_of(tile.dtype);
    int64_t lines = std::max<int64_t>(limit / line_bytes, 1);
    if (lines > kMxfp4Block && lines < parameter.size[outer]) lines -= lines % kMxfp4Block;
    const int64_t experts =
        std::max<int64_t>(std::min(limit, kMiB / 2) / (line_bytes * parameter.size[outer]), 1);
    for (int64_t expert = 0; expert < parameter.size[kExpert]; expert += experts) {
      tile.region[kExpert] = {expert, std::min(experts, parameter.size[kExpert] - expert)};
      for (int64_t line = 0; line < parameter.size[outer]; line += lines) {
        tile.region[outer] = {line, std::min(lines, parameter.size[outer] - line)};
        tiles_.push_back(tile);
      }
    }
  }

  std::span<const std::byte> load(const Tile& tile, Plane plane, size_t ParameterPair::*side,
                                  Worker& worker) const {
    const DType dtype = plane == Plane::kValues ? tile.dtype : DType::kU8;
    const int64_t rows = tile.region[kRow].size * tile.ways();
    const int64_t columns = tile.region[kColumn].size / values_per_element(plane);
    const int64_t size = tile.values() / values_per_element(plane) * size_of(dtype);
    const int64_t row_stride = tile.transposed ? 1 : columns;
    std::byte* data = worker.buffer.reserve(size);
    worker.requests.assign(1,
                           {pairs_[tile.pair].*side,
                            tile.region,
                            data,
                            {rows * columns, row_stride * tile.ways(), tile.transposed ? rows : 1},
                            dtype,
                            plane});
    if (tile.partner) {
      worker.requests.push_back(worker.requests.front());
      worker.requests.back().parameter = pairs_[*tile.partner].*side;
      worker.requests.back().to += row_stride * size_of(dtype);
    }
    worker.gatherer.gather(worker.requests);
    return {data, static_cast<size_t>(size)};
  }

  void compare(const Tile& tile, Worker& first, Worker& second) {
    std::span<const std::byte> a;
    std::span<const std::byte> b;
    const auto same_bytes = [&](Plane plane) {
      a = load(tile, plane, &ParameterPair::first, first);
      b = load(tile, plane, &ParameterPair::second, second);
      return std::memcmp(a.data(), b.data(), a.size()) == 0;
    };
    if (tile.packed && same_bytes(Plane::kScales) && same_bytes(Plane::kCodes)) return;
    if (!same_bytes(Plane::kValues)) measure(tile, a.data(), b.data());
  }

  void measure(const Tile& tile, const std::byte* a, const std::byte* b) {
    constexpr int64_t kStep = 4096;
    const int64_t run = tile.transposed ? 1 : tile.region[kColumn].size;
    std::array<Difference, 2> found{};
    std::array<std::array<float, kStep>, 2> values{};
    for (int64_t start = 0; start < tile.values(); start += kStep) {
      const int64_t count = std::min(kStep, tile.values() - start);
      for (size_t side = 0; const std::byte* data : {a, b}) {
        const SourceLines in{
            plain_encoding(tile.dtype), {{data + start * size_of(tile.dtype)}}, {}, 1, count};
        (void)convert_lines(in, DType::kF32,
                            {{std::as_writable_bytes(std::span(values[side++])).data()}});
      }
      for (int64_t i = 0; i < count; ++i) {
        const float x = values[0][static_cast<size_t>(i)];
        const float y = values[1][static_cast<size_t>(i)];
        if (x == y || (std::isnan(x) && std::isnan(y))) continue;
        Difference& difference = found[static_cast<size_t>((start + i) / run % tile.ways())];
        ++difference.count;
        const double gap = std::abs(static_cast<double>(x) - y);
        if (std::isfinite(gap)) difference.largest = std::max(difference.largest, gap);
      }
    }
    const std::scoped_lock lock(mutex_);
    for (size_t way = 0; const size_t pair : {tile.pair, tile.partner.value_or(tile.pair)}) {
      differences_[pair].count += found[way].count;
      differences_[pair].largest = std::max(differences_[pair].largest, found[way++].largest);
    }
  }

  CheckedReader& first_;
  CheckedReader& second_;
  std::span<const ParameterPair> pairs_;
  std::vector<Tile> tiles_;
  std::mutex mutex_;
  std::vector<Difference> differences_;
};

}  // namespace

std::vector<Difference> compare_values(CheckedReader& first, CheckedReader& second,
                                       std::span<const ParameterPair> pairs, Runner& runner) {
  return Comparer(first, second, pairs).run(runner);
}

}  // namespace reloom

#include "verify/fingerprint.h"

#include "source/replicas.h"
#include "verify/opaque.h"
#include "verify/tiles.h"

namespace reloom {
namespace {

using std::uint64_t;

constexpr int kVersion = 1;

// By way. The indices of a line are evenly spaced, and so are those of whole rows.
std::array<uint64_t, 2> digest_tile(const Parameter& parameter, const Tile& tile,
                                    const LoadedTile& loaded) {
  const int64_t rows = parameter.size[kRow];
  const int64_t columns = parameter.size[kColumn];
  const Axis outer = tile.transposed ? kColumn : kRow;
  const Range lines = tile.region[outer];
  const int64_t at_once = !tile.transposed && tile.region[kColumn].size == columns ? lines.size : 1;
  const auto step = static_cast<uint64_t>(tile.transposed ? columns : 1);
  std::array<uint64_t, 2> digests{};
  for (Stretch part : tile.stretches()) {
    for (int64_t line = lines.begin; line < lines.end(); line += at_once) {
      part.region[outer] = {line, at_once};
      const auto& [expert, row, column] = part.region;
      const auto first =
          static_cast<uint64_t>((expert.begin * rows + row.begin) * columns + column.begin);
      const Indices indices = part.way[0] == part.way[1] ? Indices{{first, first + step}, 2 * step}
                                                         : Indices{{first, first}, step};
      const auto [even, odd] = hash_values(loaded.values(part), indices);
      digests[part.way[0]] += even;
      digests[part.way[1]] += odd;
    }
  }
  return digests;
}

// By parameter.
std::vector<std::atomic<uint64_t>> digest_tiles(const Tiling& tiling, CheckedReader& reader,
                                                Runner& runner) {
  const Model& model = reader.source().model();
  std::vector<std::atomic<uint64_t>> digests(model.parameters().size());
  tiling.scan(reader, runner, [&](const Tile& tile, const LoadedTile& loaded) {
    const std::array<size_t, 2>& parameters = tile.parameter[0];
    const std::array<uint64_t, 2> found = digest_tile(model[parameters[0]], tile, loaded);
    for (size_t way = 0; way < tile.ways; ++way) digests[parameters[way]] += found[way];
  });
  return digests;
}

}  // namespace

Fingerprint take_fingerprint(CheckedReader& reader, Runner& runner) {
  const Source& source = reader.source();
  source.require_flawless();
  check_replicas(reader, runner);
  const auto digests = digest_tiles(Tiling(source, runner.memory()), reader, runner);
  Fingerprint fingerprint{kVersion, {}};
  for (size_t index = 0; index < digests.size(); ++index) {
    fingerprint.parameters[source.model()[index].name] = digests[index];
  }
  const std::vector<size_t> opaque = opaque_parameters(source);
  for (size_t index = 0; const uint64_t digest : digest_opaque(reader, opaque, runner)) {
    fingerprint.parameters[source.model()[opaque[index++]].name] = digest;
  }
  return fingerprint;
}

}  // namespace reloom

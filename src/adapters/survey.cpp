#include "adapters/survey.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>
#include <random>
#include <tuple>
#include <vector>

#include "adapters/merged_source.h"
#include "adapters/merged_tensor.h"
#include "codecs/round_trip.h"
#include "layouts/carried.h"
#include "source/flat.h"

namespace reloom {
namespace {

// A line's own share lies between 0 and 1, so this many draws are off by 0.01 or so.
constexpr int64_t kDraws = 1024;
// Short lines are drawn more often, and an update of no more values than this is measured whole.
constexpr int64_t kLeastValues = 2 * kMiB;
constexpr int64_t kTileValues = 64 * kKiB;
constexpr int64_t kScratch = 2 * Gatherer::kScratch + 2 * kMiB;

void add(Survival& sums, const Survival& more, double weight = 1) {
  sums.update += weight * more.update;
  sums.left += weight * more.left;
}

std::byte* bytes_of(std::vector<float>& values) {
  return reinterpret_cast<std::byte*>(values.data());
}

// Lines of one expert's matrix.
struct Patch {
  const StoredTensor* tensor = nullptr;
  const MergedTensor* factored = nullptr;  // Null unless the update comes from factors alone.
  Format rounding;
  int64_t expert = 0;
  Range lines;
  int64_t draws = 0;
  double energy = 0;
  Survival sums{};
};

// The fewest lines that hold whole blocks.
int64_t block_lines(const Format& rounding, const StackedLines& stack) {
  const Block block = block_of(rounding);
  const int64_t lines = stack.are_rows ? block.rows : block.columns;
  return lines == Block::kAll ? stack.lines : lines;
}

int64_t tile_lines(const Format& rounding, const StackedLines& stack) {
  return round_up(ceil_div(kTileValues, stack.length), block_lines(rounding, stack));
}

// How many bands of lines a patch is due, for this share of the update.
int64_t draws_for(const Patch& patch, double share) {
  const StackedLines stack(*patch.tensor);
  const int64_t band = block_lines(patch.rounding, stack);
  // A band of many lines says more than one line, and costs more.
  const int64_t all = std::max(kDraws / (band > 1 ? 4 : 1), kLeastValues / (band * stack.length));
  return static_cast<int64_t>(std::ceil(share * static_cast<double>(all)));
}

// One for each thread.
class Surveyor {
 public:
  Surveyor(CheckedReader& merged, CheckedReader& base)
      : merged_{Gatherer(merged)}, base_{Gatherer(base)} {}

  void survey(Patch& patch, size_t seed) {
    const StackedLines stack(*patch.tensor);
    const int64_t band = block_lines(patch.rounding, stack);
    patch.sums = {};
    if (patch.factored != nullptr && patch.draws * band < stack.lines) {
      return draw(patch, band, seed);
    }
    const int64_t step = tile_lines(patch.rounding, stack);
    for (int64_t first = patch.lines.begin; first < patch.lines.end(); first += step) {
      add(patch.sums, measure(patch, intersect(patch.lines, {first, step})));
    }
    patch.energy = patch.sums.update;
  }

 private:
  // One draw falls into each of `draws` equal parts of the energy.
  void draw(Patch& patch, int64_t band, size_t seed) {
    std::vector<double> energies = patch.factored->update_energies(patch.expert);
    const bool rescaled = patch.factored->rescales(patch.expert);
    if (rescaled) {
      // Magnitudes move every line, by an amount that only the base shows.
      const double all = std::accumulate(energies.begin(), energies.end(), 0.0);
      for (double& energy : energies)
        energy += all == 0 ? 1 : all / static_cast<double>(energies.size());
    }
    patch.energy = std::accumulate(energies.begin(), energies.end(), 0.0);
    if (!std::isfinite(patch.energy)) fail_too_large(patch);
    if (patch.energy == 0) return;
    const double part = patch.energy / static_cast<double>(patch.draws);
    std::mt19937 random(static_cast<std::uint32_t>(seed));
    const auto place_of = [&](int64_t number) {
      return (static_cast<double>(number) + std::ldexp(static_cast<double>(random()), -32)) * part;
    };
    int64_t drawn = 0;
    double next = place_of(0);
    double passed = 0;
    for (int64_t first = 0; first < patch.lines.size; first += band) {
      const Range lines = intersect(patch.lines, {first, band});
      const double own =
          std::accumulate(energies.begin() + first, energies.begin() + lines.end(), 0.0);
      passed += own;
      const int64_t before = drawn;
      while (drawn < patch.draws && next < passed) next = place_of(++drawn);
      if (drawn == before) continue;
      add(patch.sums, measure(patch, lines), static_cast<double>(drawn - before) * part / own);
    }
    if (rescaled) patch.energy = patch.sums.update;
  }

  [[noreturn]] static void fail_too_large(const Patch& patch) {
    fail("the adapter's update to {} is not finite; use an earlier save of the adapter",
         patch.tensor->name);
  }

  static void read(Worker& worker, const Patch& patch, const Box& box, std::vector<float>& out) {
    out.resize(static_cast<size_t>(volume(box.shape)));
    worker.requests.clear();
    OutputTensor{patch.tensor, DType::kF32}.request(box, bytes_of(out), worker.requests);
    worker.gatherer.gather(worker.requests);
  }

  // From `count` columns to rows.
  void turn(std::vector<float>& values, int64_t count) {
    constexpr int64_t kSize = sizeof(float);
    const int64_t length = std::ssize(values) / count;
    turned_.resize(values.size());
    std::ignore =
        transpose_lines({Encoding::kF32, {{bytes_of(values)}, length * kSize}, {}, count, length},
                        DType::kF32, {{bytes_of(turned_)}, count * kSize});
    std::swap(values, turned_);
  }

  Survival measure(const Patch& patch, Range lines) {
    const StackedLines stack(*patch.tensor);
    const Range whole{0, stack.length};
    const Box box = stack.box(patch.expert, lines, whole);
    read(base_, patch, box, before_);
    update_.assign(before_.size(), 0);
    if (patch.factored != nullptr && !patch.factored->rescales(patch.expert)) {
      // From the factors, since even f32 may lose some of it in the sum.
      patch.factored->add_update(patch.expert, lines, whole, bytes_of(update_));
      after_.resize(before_.size());
      std::ranges::transform(before_, update_, after_.begin(), std::plus{});
    } else {
      read(merged_, patch, box, after_);
      std::ranges::transform(after_, before_, update_.begin(), std::minus{});
    }
    const bool turns = patch.rounding.codec && !stack.are_rows;
    if (turns) {
      for (std::vector<float>* values : {&before_, &after_, &update_}) turn(*values, lines.size);
    }
    const int64_t columns = turns ? lines.size : stack.length;
    // Values that do not fit are an error when they are written.
    if (!round_rows(patch.rounding, before_, columns) ||
        !round_rows(patch.rounding, after_, columns)) {
      return {};
    }
    const Survival sums = sum_up();
    if (!std::isfinite(sums.update + sums.left)) fail_too_large(patch);
    return sums;
  }

  Survival sum_up() {
    // The kernel sums in f32, in which smaller squares may have vanished.
    constexpr double kLeastSum = 1e-25;
    zeros_.resize(update_.size());
    std::ranges::transform(after_, before_, after_.begin(), std::minus{});
    Survival sums;
    add_survival(zeros_, update_.data(), after_.data(), sums);
    if (std::isfinite(sums.update + sums.left) && sums.update > kLeastSum) return sums;
    for (size_t index = 0; index < update_.size(); ++index) {
      // A base that is not finite is no fault of the adapter's.
      if (!std::isfinite(before_[index])) update_[index] = after_[index] = 0;
    }
    sums = {};
    scalar::add_survival(zeros_, update_.data(), after_.data(), sums);
    return sums;
  }

  Worker merged_;
  Worker base_;
  std::vector<float> before_;
  std::vector<float> after_;
  std::vector<float> update_;
  std::vector<float> turned_;
  std::vector<float> zeros_;
};

// The matrices that an adapter changes.
class Patches {
 public:
  Patches(const Source& merged, const Source& base, const Roundings& roundings)
      : merged_(merged), base_(base), roundings_(roundings) {
    std::vector<bool> covered(roundings.size());
    for (const StoredTensor& tensor : merged.layout()) {
      if (tensor.codec) continue;
      const std::vector<Chunk>& chunks = merged.container().at(tensor.name).chunks;
      const auto* factored =
          chunks.empty() ? nullptr : dynamic_cast<const MergedTensor*>(chunks.front().blob.get());
      if (factored == nullptr) continue;
      add_merged(tensor, *factored);
      for (const Piece& piece : tensor.pieces) covered[piece.parameter] = true;
    }
    for (size_t parameter = 0; parameter < covered.size(); ++parameter) {
      if (!covered[parameter]) add_replaced(parameter);
    }
  }

  std::vector<Patch>& all() { return patches_; }

 private:
  void add_merged(const StoredTensor& tensor, const MergedTensor& factored) {
    const std::optional<Format>& rounding = roundings_[tensor.pieces.front().parameter];
    if (!rounding) return;
    const StackedLines stack(tensor);
    for (int64_t expert = 0; expert < stack.experts; ++expert) {
      const bool replaced = std::ranges::any_of(tensor.pieces, [&](const Piece& piece) {
        return is_changed(factored.base(), base_, merged_.model()[piece.parameter].name, expert);
      });
      if (replaced) {
        add_whole(tensor, *rounding, expert);
      } else if (factored.updates(expert)) {
        patches_.push_back({&tensor, &factored, *rounding, expert, {0, stack.lines}});
      }
    }
  }

  void add_replaced(size_t parameter) {
    const std::optional<Format>& rounding = roundings_[parameter];
    const Model& model = merged_.model();
    if (!rounding || is_opaque(base_, parameter) || model[parameter].use == Use::kIndices) return;
    const std::string& name = model[parameter].name;
    const StoredTensor* tensor = nullptr;
    for (int64_t expert = 0; expert < model[parameter].size[kExpert]; ++expert) {
      if (!is_changed(merged_, base_, name, expert)) continue;
      if (tensor == nullptr) {
        tensor = &tensors_.emplace_back(
            model.is_carried() ? carried_tensor(model, parameter, name)
                               : join_rows(model, name, concatenated(model, {parameter}),
                                           {.transposed = merged_.storage(parameter).transposed}));
      }
      add_whole(*tensor, *rounding, expert);
    }
  }

  // In parts, so that threads share an embedding and a stop is heard.
  void add_whole(const StoredTensor& tensor, const Format& rounding, int64_t expert) {
    const StackedLines stack(tensor);
    const int64_t step = 64 * tile_lines(rounding, stack);
    for (int64_t first = 0; first < stack.lines; first += step) {
      patches_.push_back(
          {&tensor, nullptr, rounding, expert, intersect({0, stack.lines}, {first, step})});
    }
  }

  const Source& merged_;
  const Source& base_;
  const Roundings& roundings_;
  std::deque<StoredTensor> tensors_;
  std::vector<Patch> patches_;
};

int64_t values_in(const Patch& patch) { return patch.lines.size * patch.tensor->shape.back(); }

}  // namespace

Survival survey_update(const Source& merged, const Source& base, const Roundings& roundings,
                       Runner& runner) {
  Patches found(merged, base, roundings);
  std::vector<Patch>& patches = found.all();
  // CRCs are left to the reads that follow, which cover whole records.
  CheckedReader merged_reader(merged);
  CheckedReader base_reader(base);
  const int workers = runner.workers_for(kScratch);
  std::vector<Surveyor> surveyors;
  while (std::ssize(surveyors) < workers) surveyors.emplace_back(merged_reader, base_reader);
  std::vector<size_t> due(patches.size());
  const auto survey = [&] {
    runner.for_each(due.size(), workers, [&](size_t index, size_t worker) {
      surveyors[worker].survey(patches[due[index]], due[index]);
    });
  };

  // First as if the update were spread evenly, which spares most adapters a second reading.
  double values = 0;
  for (const Patch& patch : patches) {
    if (patch.factored != nullptr) values += static_cast<double>(values_in(patch));
  }
  for (Patch& patch : patches) {
    if (patch.factored == nullptr) continue;
    patch.draws = draws_for(patch, static_cast<double>(values_in(patch)) / values);
  }
  std::iota(due.begin(), due.end(), 0);
  survey();

  double energy = 0;
  for (const Patch& patch : patches) energy += patch.energy;
  due.clear();
  for (size_t index = 0; index < patches.size() && energy > 0; ++index) {
    Patch& patch = patches[index];
    const int64_t draws = draws_for(patch, patch.energy / energy);
    if (patch.factored == nullptr || draws <= 2 * patch.draws) continue;
    patch.draws = draws;
    due.push_back(index);
  }
  survey();

  Survival sums;
  for (const Patch& patch : patches) add(sums, patch.sums);
  return sums;
}

}  // namespace reloom

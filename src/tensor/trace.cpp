#include "tensor/trace.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "base/error.h"

namespace reloom {
namespace {

using Run = Trace::Run;
using Step = Trace::Step;
using Runs = std::vector<Run>;

// An operation that scatters single elements would otherwise fill memory.
constexpr int64_t kMostRuns = int64_t{1} << 22;

void require_few(int64_t count) {
  if (count > kMostRuns) fail("its elements are scattered over more than {} runs", kMostRuns);
}

// The sources' side of runs or the traced tensor's, with the shape there.
class Side {
 public:
  static Side from(const Dims& shape) { return {shape, &Run::from, &Step::from}; }
  static Side to(const Dims& shape) { return {shape, &Run::to, &Step::to}; }

  [[nodiscard]] const Dims& shape() const { return shape_; }
  [[nodiscard]] int64_t distance(const Step& step) const { return step.*distance_; }
  [[nodiscard]] int64_t stride(size_t axis) const { return strides_[axis]; }
  // The outermost axis that the step moves along.
  [[nodiscard]] size_t axis_of(const Step& step) const {
    size_t axis = 0;
    while (strides_[axis] > distance(step)) ++axis;
    return axis;
  }
  [[nodiscard]] int64_t pace(const Step& step) const {
    return distance(step) / strides_[axis_of(step)];
  }
  [[nodiscard]] Dims origin(const Run& run) const {
    Dims position = shape_;
    for (size_t axis = 0; axis < shape_.size(); ++axis)
      position[axis] = run.*start_ / strides_[axis] % shape_[axis];
    return position;
  }

 private:
  Side(const Dims& shape, int64_t Run::*start, int64_t Step::*distance)
      : shape_(shape), strides_(row_major_strides(shape)), start_(start), distance_(distance) {}

  Dims shape_;
  Dims strides_;
  int64_t Run::*start_;
  int64_t Step::*distance_;
};

// With only these turns of one loop.
Run part_of(Run run, size_t step, const Range& turns) {
  Step& loop = run.steps[step];
  run.from += turns.begin * loop.from;
  run.to += turns.begin * loop.to;
  loop.count = turns.size;
  if (turns.size == 1) run.steps.erase(run.steps.begin() + static_cast<std::ptrdiff_t>(step));
  return run;
}

// With one loop in place of those that continue each other on both sides.
Run merged(Run run) {
  std::ranges::sort(run.steps, {}, &Step::to);
  std::vector<Step> steps;
  for (const Step& step : run.steps) {
    Step* inner = steps.empty() ? nullptr : &steps.back();
    if (inner != nullptr && step.from == inner->from * inner->count &&
        step.to == inner->to * inner->count) {
      inner->count *= step.count;
    } else {
      steps.push_back(step);
    }
  }
  run.steps = std::move(steps);
  return run;
}

// A loop that crosses an axis a whole number of times becomes two.
void nest_loops(Run& run, const Side& side) {
  for (size_t index = 0; index < run.steps.size(); ++index) {
    const Step step = run.steps[index];
    const size_t axis = side.axis_of(step);
    const int64_t span = side.stride(axis) * side.shape()[axis];
    const int64_t turns = span / side.distance(step);
    if (span % side.distance(step) != 0 || step.count <= turns || step.count % turns != 0) continue;
    run.steps[index].count = turns;
    run.steps.push_back({step.count / turns, step.from * turns, step.to * turns});
  }
}

// The longest of the steps along an axis.
std::optional<size_t> outermost_step(const Run& run, const Side& side, size_t axis) {
  std::optional<size_t> found;
  for (size_t index = 0; index < run.steps.size(); ++index) {
    const Step& step = run.steps[index];
    if (side.axis_of(step) != axis) continue;
    if (!found || side.distance(step) > side.distance(run.steps[*found])) found = index;
  }
  return found;
}

// How far the run goes along each axis.
Dims reach_of(const Run& run, const Side& side) {
  Dims reach = Dims::zeros(side.shape().size());
  for (const Step& step : run.steps)
    reach[side.axis_of(step)] += (step.count - 1) * side.pace(step);
  return reach;
}

// A step that moves along two axes, or that runs past the end of one.
std::optional<size_t> crooked_step(const Run& run, const Side& side) {
  for (size_t index = 0; index < run.steps.size(); ++index) {
    const Step& step = run.steps[index];
    if (side.distance(step) % side.stride(side.axis_of(step)) != 0) return index;
  }
  const Dims origin = side.origin(run);
  const Dims reach = reach_of(run, side);
  for (size_t axis = 0; axis < origin.size(); ++axis) {
    if (origin[axis] + reach[axis] >= side.shape()[axis]) return outermost_step(run, side, axis);
  }
  return std::nullopt;
}

// Cut until each step stays on one axis.
Runs aligned(Runs pending, const Side& side) {
  Runs done;
  std::ranges::reverse(pending);
  while (!pending.empty()) {
    Run run = std::move(pending.back());
    pending.pop_back();
    nest_loops(run, side);
    if (const std::optional<size_t> step = crooked_step(run, side)) {
      const int64_t count = run.steps[*step].count;
      pending.push_back(part_of(run, *step, {count / 2, count - count / 2}));
      pending.push_back(part_of(run, *step, {0, count / 2}));
    } else {
      done.push_back(std::move(run));
      require_few(std::ssize(done));
    }
  }
  return done;
}

// Adds an aligned run as it lies where the axes have these strides.
void add_placed(Run run, const Side& side, const Dims& strides, int64_t offset, Runs& runs) {
  const Dims origin = side.origin(run);
  run.to = offset;
  for (size_t axis = 0; axis < origin.size(); ++axis) run.to += origin[axis] * strides[axis];
  for (Step& step : run.steps) step.to = side.pace(step) * strides[side.axis_of(step)];
  runs.push_back(std::move(run));
}

// The parts of aligned runs that lie in `range` along an axis.
Runs clipped(Runs pending, const Side& side, size_t axis, const Range& range) {
  Runs done;
  while (!pending.empty()) {
    Run run = std::move(pending.back());
    pending.pop_back();
    const int64_t first = side.origin(run)[axis];
    const int64_t last = first + reach_of(run, side)[axis];
    if (last < range.begin || first >= range.end()) continue;
    const std::optional<size_t> outer = outermost_step(run, side, axis);
    if (!outer || (first >= range.begin && last < range.end())) {
      done.push_back(std::move(run));
      continue;
    }
    const int64_t count = run.steps[*outer].count;
    const int64_t pace = side.pace(run.steps[*outer]);
    const int64_t inner = last - first - (count - 1) * pace;
    const auto turns_before = [&](int64_t position) {
      return std::min(ceil_div(std::max<int64_t>(position - first, 0), pace), count);
    };
    const int64_t begin = turns_before(range.begin);
    const int64_t end = std::max(begin, turns_before(range.end() - inner));
    if (begin < end) done.push_back(part_of(run, *outer, {begin, end - begin}));
    // These turns are partly inside.
    for (int64_t turn = turns_before(range.begin - inner); turn < begin; ++turn)
      pending.push_back(part_of(run, *outer, {turn, 1}));
    for (int64_t turn = end; turn < turns_before(range.end()); ++turn)
      pending.push_back(part_of(run, *outer, {turn, 1}));
  }
  return done;
}

// A run as one piece for each turn of the `others` of its loops.
struct Split {
  Run others;
  Piece piece;  // Without its position.
};

Split split_off_piece(Run run, const Side& parameter, const Side& stored) {
  Piece piece{.parameter = run.source, .region = {}, .origin = {}, .along = {}};
  const auto is_free = [&](int axis) {
    return std::ranges::none_of(piece.along, [&](const Along& each) { return each.axis == axis; });
  };
  for (const Axis axis : {kColumn, kRow, kExpert}) {
    const auto step = std::ranges::find_if(run.steps, [&](const Step& each) {
      return parameter.axis_of(each) == axis && parameter.pace(each) == 1 &&
             is_free(static_cast<int>(stored.axis_of(each)));
    });
    if (step == run.steps.end()) continue;
    piece.region[axis].size = step->count;
    piece.along[axis] = {static_cast<int>(stored.axis_of(*step)), stored.pace(*step)};
    run.steps.erase(step);
  }
  // Or a single row would be copied as many lines of one value.
  if (const int before = piece.along[kColumn].axis - 1;
      piece.along[kRow].axis == Along::kNowhere && before >= 0 && is_free(before)) {
    piece.along[kRow] = {before, 1};
  }
  return {std::move(run), piece};
}

std::vector<Split> splits_of(const Trace& trace, std::span<const Dims> sizes) {
  const Side stored = Side::to(trace.shape());
  std::vector<Split> splits;
  for (const Run& whole : trace.runs()) {
    const Side parameter = Side::from(sizes[whole.source]);
    for (Run& run : aligned(aligned({merged(whole)}, parameter), stored))
      splits.push_back(split_off_piece(std::move(run), parameter, stored));
  }
  return splits;
}

int64_t count_elements(const Run& run) {
  int64_t count = 1;
  for (const Step& step : run.steps) count *= step.count;
  return count;
}

void require_axis(const Dims& shape, size_t axis) {
  if (axis >= shape.size()) fail("the shape {} has no axis {}", to_string(shape), axis);
}

}  // namespace

Trace::Trace(size_t source, const Dims& shape) : shape_(shape), whole_source_(source) {
  if (volume(shape) == 0) return;
  const Dims strides = row_major_strides(shape);
  Run& run = runs_.emplace_back();
  run.source = source;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1) run.steps.push_back({shape[axis], strides[axis], strides[axis]});
  }
}

Trace Trace::concatenated(std::span<const Trace> parts, size_t axis) {
  if (parts.empty()) fail("there is nothing to concatenate");
  Dims shape = parts.front().shape_;
  require_axis(shape, axis);
  shape[axis] = 0;
  for (const Trace& part : parts) {
    require_axis(part.shape_, axis);
    Dims expected = shape;
    expected[axis] = part.shape_[axis];
    if (part.shape_ != expected) {
      fail("the shapes {} and {} cannot be joined along axis {}", to_string(parts.front().shape_),
           to_string(part.shape_), axis);
    }
    shape[axis] = checked_add(shape[axis], part.shape_[axis]);
  }
  const Dims strides = row_major_strides(shape);
  Runs runs;
  int64_t begin = 0;
  for (const Trace& part : parts) {
    const Side side = Side::to(part.shape_);
    for (Run& run : aligned(part.runs_, side))
      add_placed(std::move(run), side, strides, begin * strides[axis], runs);
    begin += part.shape_[axis];
  }
  return {shape, std::move(runs)};
}

Trace Trace::reshaped(const Dims& shape) const {
  if (volume(shape) != volume(shape_))
    fail("the shape {} cannot become {}", to_string(shape_), to_string(shape));
  Trace result = *this;
  result.shape_ = shape;
  for (Run& run : result.runs_) run = merged(std::move(run));
  return result;
}

Trace Trace::permuted(const Dims& order) const {
  Dims axes;
  while (axes.size() < shape_.size()) axes.push_back(static_cast<int64_t>(axes.size()));
  if (!std::ranges::is_permutation(order, axes))
    fail("{} is no order of the axes of {}", to_string(order), to_string(shape_));
  Dims shape;
  for (const int64_t axis : order) shape.push_back(shape_[static_cast<size_t>(axis)]);
  const Dims theirs = row_major_strides(shape);
  Dims strides = theirs;
  for (size_t axis = 0; axis < order.size(); ++axis)
    strides[static_cast<size_t>(order[axis])] = theirs[axis];
  const Side side = Side::to(shape_);
  Runs runs;
  for (Run& run : aligned(runs_, side)) add_placed(std::move(run), side, strides, 0, runs);
  return {shape, std::move(runs)};
}

Trace Trace::narrowed(size_t axis, const Range& range) const {
  require_axis(shape_, axis);
  if (range.begin < 0 || range.size < 0 || range.size > shape_[axis] - range.begin) {
    fail("{} positions from {} do not lie in axis {} of {}", range.size, range.begin, axis,
         to_string(shape_));
  }
  Dims shape = shape_;
  shape[axis] = range.size;
  if (range.size == 0) return {shape, {}};
  const Dims strides = row_major_strides(shape);
  const Side side = Side::to(shape_);
  Runs runs;
  for (Run& run : clipped(aligned(runs_, side), side, axis, range))
    add_placed(std::move(run), side, strides, -range.begin * strides[axis], runs);
  std::ranges::sort(runs, {}, &Run::to);
  return {shape, std::move(runs)};
}

bool Trace::is_unmoved(size_t source) const {
  return std::ranges::all_of(runs_, [&](const Run& run) {
    return run.source == source && run.from == run.to &&
           std::ranges::all_of(run.steps, [](const Step& step) { return step.from == step.to; });
  });
}

int64_t Trace::count_pieces(std::span<const Dims> sizes) const {
  int64_t count = 0;
  for (const Split& split : splits_of(*this, sizes)) count += count_elements(split.others);
  return count;
}

std::vector<Piece> Trace::pieces(std::span<const Dims> sizes) const {
  const Side stored = Side::to(shape_);
  std::vector<Piece> pieces;
  for (auto& [others, piece] : splits_of(*this, sizes)) {
    const Side parameter = Side::from(sizes[others.source]);
    const int64_t count = count_elements(others);
    require_few(std::ssize(pieces) + count);
    for (int64_t index = 0; index < count; ++index) {
      Run corner{others.source, others.from, others.to, {}};
      for (int64_t rest = index; const Step& step : others.steps) {
        corner.from += rest % step.count * step.from;
        corner.to += rest % step.count * step.to;
        rest /= step.count;
      }
      const Dims begin = parameter.origin(corner);
      for (const Axis axis : kAxes) piece.region[axis].begin = begin[axis];
      piece.origin = stored.origin(corner);
      pieces.push_back(piece);
    }
  }
  return pieces;
}

std::vector<Trace> inverted(std::span<const Trace> traces, std::span<const Dims> source_shapes) {
  std::vector<Runs> runs(source_shapes.size());
  for (size_t index = 0; index < traces.size(); ++index) {
    for (Run run : traces[index].runs()) {
      Runs& list = runs.at(std::exchange(run.source, index));
      std::swap(run.from, run.to);
      for (Step& step : run.steps) std::swap(step.from, step.to);
      list.push_back(std::move(run));
    }
  }
  std::vector<Trace> result;
  result.reserve(runs.size());
  for (Runs& list : runs) result.emplace_back(source_shapes[result.size()], std::move(list));
  return result;
}

}  // namespace reloom

#include "codecs/keeping.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <tuple>

namespace reloom {
namespace {

// Worked on at once, so that they and what they decode to stay in a core's own cache.
constexpr int64_t kPatchValues = 16 * kKiB;
constexpr int64_t kFloatBytes = sizeof(float);

using CellSizes = std::array<int64_t, Window::kMostPlanes>;

bool is_of_matrix(const Plane& plane) { return plane.block == kWholeMatrix; }

bool has_block_scales(const Codec& codec) {
  return !std::all_of(codec.planes.begin() + 1, codec.planes.end(), is_of_matrix);
}

// The values whose cells can be exchanged without any others', if need be bit by bit.
Block scale_block(const Codec& codec) {
  Block block{1, codec.block().columns};
  for (const Plane& plane : codec.planes) {
    if (is_of_matrix(plane) || plane.packs_rows) continue;
    block.rows = std::lcm(block.rows, plane.block.rows);
  }
  return block;
}

Block patch_size(const Codec& codec, const Block& window) {
  const auto whole = [](int64_t most, int64_t unit) { return std::max(most / unit * unit, unit); };
  const int64_t least_rows = std::min(codec.block().rows, window.rows);
  const int64_t columns =
      std::min(whole(kPatchValues / least_rows, codec.block().columns), window.columns);
  return {std::min(whole(kPatchValues / columns, codec.block().rows), window.rows), columns};
}

// For a weight dtype.
float load_float(const std::byte* cell, DType dtype) {
  float value = 0;
  std::ignore = convert_lines({plain_encoding(dtype), {{cell}}, {}, 1, 1}, DType::kF32,
                              {{reinterpret_cast<std::byte*>(&value)}});
  return value;
}

bool store_float(float value, std::byte* cell, DType dtype) {
  return convert_lines({Encoding::kF32, {{reinterpret_cast<const std::byte*>(&value)}}, {}, 1, 1},
                       dtype, {{cell}});
}

// Doubles the matrix's scale until it holds the peak. Codes and blocks' scales that are floats then
// only change their exponents, so that the values that did not change stay exact. Integers would
// lose a bit. The cell may hold the scale or its inverse.
bool double_scale(const Codec& codec, const Window& window, float peak) {
  if (codec.precision.starts_with("int")) return false;
  for (size_t plane = 0; plane < codec.planes.size(); ++plane) {
    const Cells& cells = window.planes[plane];
    if (!is_of_matrix(codec.planes[plane]) || !is_weight_dtype(cells.dtype)) continue;
    const float scale = load_float(cells.first, cells.dtype);
    const float before = codec.capacity(window);
    if (!(before > 0) || !std::isfinite(peak / before)) return false;
    // The least that brings the peak within it. Dividing may round down to a power of two.
    int steps = std::ilogb(peak / before);
    while (std::ldexp(before, steps) < peak) ++steps;
    for (const int exponent : {steps, -steps}) {
      if (!store_float(std::ldexp(scale, exponent), cells.first, cells.dtype)) continue;
      const float after = codec.capacity(window);
      if (std::isfinite(after) && after == std::ldexp(before, steps)) return true;
    }
  }
  return false;
}

// Of a plane whose cells each hold the bits of several rows.
void merge_row_bits(const CellChoice* choices, int64_t cells_a_block, int64_t cell_bytes,
                    std::uint64_t mask, const std::array<const std::byte*, 3>& lines,
                    std::span<std::byte> out) {
  const auto size = static_cast<size_t>(cell_bytes);
  for (int64_t cell = 0; cell * cell_bytes < std::ssize(out); ++cell) {
    const auto choice = static_cast<size_t>(choices[cell / cells_a_block]);
    std::uint64_t own = 0;
    std::uint64_t chosen = 0;
    std::memcpy(&own, &out[cell * size], size);
    std::memcpy(&chosen, lines[choice] + cell * cell_bytes, size);
    own = (own & ~mask) | (chosen & mask);
    std::memcpy(&out[cell * size], &own, size);
  }
}

std::vector<Range> blocks_met(const Progression& lines, int64_t side) {
  std::vector<Range> runs;
  // Steps no longer than a block pass over none.
  const int64_t run = lines.step <= side ? lines.count : 1;
  for (int64_t done = 0; done < lines.count; done += run) {
    const int64_t first = (lines.first + done * lines.step) / side;
    runs.push_back({first, (lines.first + (done + run - 1) * lines.step) / side - first + 1});
  }
  return runs;
}

float* room_for(const SourceLines& values, std::vector<float>& floats) {
  floats.resize(std::max(floats.size(), static_cast<size_t>(values.count * values.length)));
  return floats.data();
}

const float* decoded(const Codec& codec, const Window& window, float* out) {
  codec.decode(window, {{reinterpret_cast<std::byte*>(out)}, window.columns.size * kFloatBytes});
  return out;
}

}  // namespace

void Outcome::add(const Outcome& more) {
  loss = {loss.values + more.loss.values, loss.errors + more.loss.errors};
  survival = {survival.update + more.survival.update, survival.left + more.survival.left};
  blocks += more.blocks;
  kept += more.kept;
  rescaled += more.rescaled;
}

Progression Progression::within(const Range& range) const {
  const auto before = [&](int64_t end) {
    return std::min(ceil_div(std::max<int64_t>(end - first, 0), step), count);
  };
  const int64_t skipped = before(range.begin);
  return {first + skipped * step - range.begin, before(range.end()) - skipped, step};
}

bool holds_peak(const Codec& codec, const Window& window, float peak) {
  // A decoder may multiply in another order.
  const float capacity = codec.capacity(window) * (1 + 0x1p-20F);
  if (peak <= capacity) return std::isfinite(capacity) || peak == 0;
  return std::ranges::any_of(std::array{DType::kBF16, DType::kF16}, [&](DType dtype) {
    std::array<std::byte, 2> rounded{};
    return store_float(capacity, rounded.data(), dtype) &&
           peak <= load_float(rounded.data(), dtype);
  });
}

// Whole blocks of a job.
struct Keeper::Patch : Job {
  CellSizes cell_bytes;
  Range rows;  // Within the job.
  Range columns;
  Block block;  // Under one scale.

  [[nodiscard]] Patch part(const Range& its_rows, const Range& its_columns) const {
    Patch patch = *this;
    patch.rows = its_rows;
    patch.columns = its_columns;
    patch.block.columns = std::min(block.columns, its_columns.size);
    patch.values = values.some_lines(its_rows.begin, its_rows.size);
    patch.values.values.base[0] += its_columns.begin * size_of(exact_dtype(values.encoding));
    patch.values.length = its_columns.size;
    for (Window* window : {&patch.released, &patch.out}) {
      *window = window->some_rows(its_rows.begin, its_rows.size);
      window->columns = {window->columns.begin + its_columns.begin, its_columns.size};
      for (size_t plane = 0; plane < codec.planes.size(); ++plane) {
        window->planes[plane].first +=
            its_columns.begin / codec.planes[plane].block.columns * cell_bytes[plane];
      }
    }
    return patch;
  }

  [[nodiscard]] int64_t blocks_across() const { return ceil_div(columns.size, block.columns); }
  [[nodiscard]] int64_t lines(size_t plane) const {
    return ceil_div(rows.size, codec.planes[plane].block.rows);
  }
  [[nodiscard]] int64_t line_bytes(size_t plane) const {
    return ceil_div(columns.size, codec.planes[plane].block.columns) * cell_bytes[plane];
  }

  void copy_released(size_t plane, const Window& to) const {
    const Cells& from = released.planes[plane];
    const Cells& cells = to.planes[plane];
    for (int64_t line = 0; line < lines(plane) && cells.first != from.first; ++line) {
      std::memcpy(cells.first + line * cells.stride, from.first + line * from.stride,
                  static_cast<size_t>(line_bytes(plane)));
    }
  }
  void copy_released(const Window& to) const {
    for (size_t plane = 0; plane < codec.planes.size(); ++plane) copy_released(plane, to);
  }

  // Of the blocks that the portion meets. Without choices, it counts them all.
  [[nodiscard]] int64_t count_kept(const Portion& portion, const CellChoice* choices) const {
    int64_t count = 0;
    for (const Range& down : blocks_met(portion.rows.within(rows), block.rows)) {
      for (const Range& across : blocks_met(portion.columns.within(columns), block.columns)) {
        if (choices == nullptr) count += down.size * across.size;
        for (int64_t row = down.begin; choices != nullptr && row < down.end(); ++row) {
          const CellChoice* first = choices + row * blocks_across() + across.begin;
          count += std::count(first, first + across.size, CellChoice::kReleased);
        }
      }
    }
    return count;
  }
};

int64_t Keeper::memory_for(const Codec& codec, const Block& matrix) {
  // Four floats, two scores, and cells that are smaller than the values.
  constexpr int64_t kBytesAValue = 8 * kFloatBytes;
  const Block size = patch_size(codec, matrix);
  return std::max(size.rows * size.columns, kPatchValues) * kBytesAValue;
}

bool Keeper::encode(const Job& job, std::span<Portion> portions) {
  const Codec& codec = job.codec;
  const Block size{job.values.count, job.values.length};
  Patch whole{job, {}, {0, size.rows}, {0, size.columns}, scale_block(codec)};
  for (size_t plane = 0; plane < codec.planes.size(); ++plane) {
    const Dims shape = {job.out.matrix.rows, job.out.matrix.columns};
    whole.cell_bytes[plane] = codec.grid(plane, shape, job.out.planes[plane].dtype).cell_bytes;
    if (is_of_matrix(codec.planes[plane])) whole.copy_released(plane, job.out);
  }
  Scaling grown{.given = Scaling::Given::kMatrix};
  if (job.outgrown && !double_scale(codec, job.out, *job.outgrown)) grown = {*job.outgrown};

  const Block step = patch_size(codec, size);
  for (int64_t row = 0; row < size.rows; row += step.rows) {
    for (int64_t column = 0; column < size.columns; column += step.columns) {
      const Patch patch = whole.part(intersect(whole.rows, {row, step.rows}),
                                     intersect(whole.columns, {column, step.columns}));
      const Trained trained = decode_release(patch);
      const bool changes = job.outgrown || measure(patch, trained, trained.released, portions);
      if (!changes) {
        patch.copy_released(patch.out);
      } else if (job.outgrown ? codec.encode(patch.values, grown, patch.out, nullptr)
                              : choose(patch, trained)) {
        measure(patch, trained, decoded(codec, patch.out, room_for(patch.values, decoded_[0])),
                portions);
      } else {
        return false;
      }
      for (size_t index = 0; index < portions.size(); ++index) {
        Outcome& outcome = outcomes_[index];
        outcome.blocks = patch.count_kept(portions[index], nullptr);
        if (!job.outgrown) {
          outcome.kept =
              changes ? patch.count_kept(portions[index], choices_.data()) : outcome.blocks;
        }
        portions[index].outcome.add(outcome);
      }
    }
  }
  return true;
}

Trained Keeper::decode_release(const Patch& patch) {
  const SourceLines& values = patch.values;
  const float* released = decoded(patch.codec, patch.released, room_for(values, released_));
  if (patch.dtype == exact_dtype(values.encoding)) {
    return {values, released, released, values.length};
  }
  const int64_t count = values.count * values.length;
  auto* narrow = reinterpret_cast<std::byte*>(room_for(values, decoded_[0]));
  float* held = room_for(values, held_);
  // One that overflows equals no finite value.
  std::ignore = convert_lines(
      {Encoding::kF32, {{reinterpret_cast<const std::byte*>(released)}}, {}, 1, count}, patch.dtype,
      {{narrow}});
  std::ignore = convert_lines({plain_encoding(patch.dtype), {{narrow}}, {}, 1, count}, DType::kF32,
                              {{reinterpret_cast<std::byte*>(held)}});
  return {values, released, held, values.length};
}

bool Keeper::measure(const Patch& patch, const Trained& trained, const float* written,
                     std::span<const Portion> portions) {
  outcomes_.assign(portions.size(), {});
  bool updated = false;
  for (size_t index = 0; index < portions.size(); ++index) {
    const Progression rows = portions[index].rows.within(patch.rows);
    const Progression columns = portions[index].columns.within(patch.columns);
    // Neighbouring values at once, and others a column at a time.
    const int64_t run = columns.step == 1 ? columns.count : 1;
    for (int64_t done = 0; done < columns.count && rows.count > 0; done += run) {
      const int64_t column = columns.first + done * columns.step;
      const int64_t at = rows.first * trained.stride + column;
      Trained part{trained.values.some_lines(rows.first, rows.count, rows.step),
                   trained.released + at, trained.held + at, trained.stride * rows.step};
      part.values.values.base[0] += column * size_of(exact_dtype(part.values.encoding));
      part.values.length = run;
      updated |= add_outcome(part, written + at, outcomes_[index].loss, outcomes_[index].survival);
    }
  }
  return updated;
}

Window Keeper::spare_copy(const Patch& patch, Planes& planes) {
  Window window = patch.released;
  for (size_t plane = 0; plane < patch.codec.planes.size(); ++plane) {
    const auto size = static_cast<size_t>(patch.lines(plane) * patch.line_bytes(plane));
    planes[plane].resize(std::max(planes[plane].size(), size));
    window.planes[plane].first = planes[plane].data();
    window.planes[plane].stride = patch.line_bytes(plane);
  }
  patch.copy_released(window);
  return window;
}

bool Keeper::choose(const Patch& patch, const Trained& trained) {
  using Given = Scaling::Given;
  const Codec& codec = patch.codec;
  Window same = spare_copy(patch, candidates_[0]);
  Window fresh = same;
  const bool fits = codec.encode(patch.values, {.given = Given::kAll}, same, nullptr);
  if (has_block_scales(codec) || !fits) {
    fresh = spare_copy(patch, candidates_[1]);
    if (!codec.encode(patch.values, {.given = Given::kMatrix}, fresh, nullptr)) return false;
    if (!fits) same = fresh;
  }
  const float* same_values = decoded(codec, same, room_for(patch.values, decoded_[0]));
  const float* fresh_values = fresh.planes[0].first == same.planes[0].first
                                  ? same_values
                                  : decoded(codec, fresh, room_for(patch.values, decoded_[1]));
  const int64_t across = patch.blocks_across();
  choices_.resize(static_cast<size_t>(ceil_div(patch.rows.size, patch.block.rows) * across));
  for (int64_t row = 0; row < patch.rows.size; row += patch.block.rows) {
    const int64_t at = row * trained.stride;
    const int64_t count = std::min(patch.block.rows, patch.rows.size - row);
    choose_blocks({trained.values.some_lines(row, count), trained.released + at, trained.held + at,
                   trained.stride},
                  {same_values + at, fresh_values + at}, patch.block.columns, scores_,
                  &choices_[row / patch.block.rows * across]);
  }
  merge(patch, same, fresh);
  return true;
}

void Keeper::merge(const Patch& patch, const Window& same_scale, const Window& fresh_scale) const {
  for (size_t index = 0; index < patch.codec.planes.size(); ++index) {
    const Plane& plane = patch.codec.planes[index];
    if (is_of_matrix(plane)) continue;
    // The bits after a matrix's last row are the release's too.
    if (plane.packs_rows) patch.copy_released(index, patch.out);
    const int64_t cells = ceil_div(patch.block.columns, plane.block.columns);
    const int64_t size = patch.cell_bytes[index];
    for (int64_t row = 0; row < patch.rows.size; row += plane.packs_rows ? 1 : plane.block.rows) {
      const CellChoice* choices = &choices_[row / patch.block.rows * patch.blocks_across()];
      const std::array<const std::byte*, 3> lines = {patch.released.planes[index].row(row),
                                                     same_scale.planes[index].row(row),
                                                     fresh_scale.planes[index].row(row)};
      const std::span out(patch.out.planes[index].row(row),
                          static_cast<size_t>(patch.line_bytes(index)));
      if (!plane.packs_rows) {
        merge_runs(choices, cells * size, lines, out);
        continue;
      }
      const int64_t bits = 8 * size / plane.block.rows;
      const std::uint64_t mask = ~std::uint64_t{0} >> (64 - bits)
                                                          << (row % plane.block.rows * bits);
      merge_row_bits(choices, cells, size, mask, lines, out);
    }
  }
}

}  // namespace reloom

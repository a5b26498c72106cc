#include "adapters/factor.h"

#include <algorithm>
#include <array>

#include "kernels/kernels.h"
#include "kernels/reductions.h"

namespace reloom {
namespace {

constexpr int64_t kBlockValues = kMiB;
constexpr int64_t kCacheBytes = 32 * kMiB;
constexpr int64_t kCacheLine = 16;  // In values.

// Reads a factor's tensor as f32, a stretch at a time. Places count from the factor's first value.
class Window {
 public:
  Window(const Factor& factor, int64_t end) : factor_(factor), end_(end) {}

  const float* values(int64_t first, int64_t count) {
    if (first < first_ || first + count > first_ + std::ssize(values_)) {
      constexpr int64_t kAhead = 32 * kKiB;
      load(first, std::max(count, std::min(kAhead, end_ - first)));
    }
    return values_.data() + (first - first_);
  }

 private:
  void load(int64_t first, int64_t count) {
    const int64_t size = size_of(factor_.dtype);
    first_ = first;
    values_.resize(static_cast<size_t>(count));
    const std::span<std::byte> to = std::as_writable_bytes(std::span(values_));
    if (factor_.dtype == DType::kF32) return factor_.blob->read(factor_.offset + first * size, to);
    bytes_.resize(static_cast<size_t>(count * size));
    factor_.blob->read(factor_.offset + first * size, bytes_);
    const SourceLines in{plain_encoding(factor_.dtype), {{bytes_.data()}}, {}, 1, count};
    std::ignore = convert_lines(in, DType::kF32, {{to.data()}});  // Widening cannot overflow.
  }

  const Factor& factor_;
  int64_t end_;
  int64_t first_ = 0;
  std::vector<std::byte> bytes_;
  std::vector<float> values_;
};

// Some lines of another blob, in another order.
class PickedLines final : public Blob {
 public:
  PickedLines(BlobPtr whole, std::vector<int64_t> offsets, int64_t length)
      : Blob(whole->name(), std::ssize(offsets) * length),
        whole_(std::move(whole)),
        offsets_(std::move(offsets)),
        length_(length) {}

 private:
  void read_checked(int64_t offset, std::span<std::byte> out) const override {
    while (!out.empty()) {
      auto line = static_cast<size_t>(offset / length_);
      const int64_t from = offsets_[line] + offset % length_;
      int64_t count = length_ - offset % length_;
      while (count < std::ssize(out) && offsets_[++line] == from + count) count += length_;
      count = std::min(count, std::ssize(out));
      whole_->read(from, out.first(static_cast<size_t>(count)));
      out = out.subspan(static_cast<size_t>(count));
      offset += count;
    }
  }

  BlobPtr whole_;
  std::vector<int64_t> offsets_;
  int64_t length_;
};

// The part of [0, total) that holds `index`, when that is cut into parts of `size`.
Range part_with(int64_t index, int64_t size, int64_t total) {
  return intersect({0, total}, {index - index % size, size});
}

Range indices_with(const Factor& factor, int64_t index) {
  return part_with(index, std::max(kBlockValues / factor.rank, kCacheLine), factor.length);
}

// PEFT's lora_B has the experts side by side, so that reading one is reading them all.
Range experts_with(const Factor& factor, int64_t expert) {
  const bool side_by_side =
      factor.expert_step == 1 || (factor.expert_step > 0 && factor.expert_step < factor.index_step);
  if (!side_by_side) return {expert, 1};
  const int64_t fitting = std::max<int64_t>(kBlockValues / (factor.rank * factor.length), 1);
  return part_with(expert, fitting, factor.experts);
}

}  // namespace

Factor Factor::slice(int64_t first, int64_t count, int64_t step) const {
  Factor part = *this;
  part.offset += first * index_step * size_of(dtype);
  part.length = count;
  part.index_step *= step;
  return part;
}

Factor rows_in(const Factor& factor, std::span<const Piece> pieces) {
  const auto slice_for = [&](const Piece& piece) {
    const Along along = piece.along[kRow];
    return factor.slice(piece.origin[static_cast<size_t>(along.axis)], piece.region[kRow].size,
                        along.step);
  };
  if (pieces.size() == 1) return slice_for(pieces.front());
  if (factor.index_step != factor.rank * factor.experts) {
    fail("internal error: the rows of {} are not lines", factor.name);
  }
  const int64_t size = size_of(factor.dtype);
  std::vector<int64_t> offsets;
  for (const Piece& piece : pieces) {
    const Range rows = piece.region[kRow];
    const Factor part = slice_for(piece);
    offsets.resize(std::max(offsets.size(), static_cast<size_t>(rows.end())));
    for (int64_t row = 0; row < rows.size; ++row) {
      offsets[static_cast<size_t>(rows.begin + row)] = part.offset + row * part.index_step * size;
    }
  }
  Factor picked = factor;
  picked.offset = 0;
  picked.length = std::ssize(offsets);
  picked.blob =
      std::make_shared<PickedLines>(factor.blob, std::move(offsets), factor.index_step * size);
  return picked;
}

FactorBlock::FactorBlock(const Factor& factor, Range experts, Range indices)
    : experts_(experts),
      indices_(indices),
      rank_(factor.rank),
      // An odd number of cache lines, so that the steps of the rank fall into different sets.
      stride_((ceil_div(indices.size, kCacheLine) | 1) * kCacheLine),
      values_(static_cast<size_t>(experts.size * rank_ * stride_)) {
  struct Loop {
    int64_t count;
    int64_t from;
    int64_t to;
  };
  std::array<Loop, 3> loops = {{{experts.size, factor.expert_step, rank_ * stride_},
                                {rank_, factor.rank_step, stride_},
                                {indices.size, factor.index_step, 1}}};
  // In the order of the file.
  std::ranges::sort(loops, std::greater{},
                    [](const Loop& loop) { return std::pair(loop.count == 1, loop.from); });
  const int64_t first = experts.begin * factor.expert_step + indices.begin * factor.index_step;
  int64_t end = first + 1;
  for (const Loop& loop : loops) end += (loop.count - 1) * loop.from;

  Window window(factor, end);
  const auto [outer, middle, inner] = loops;
  for (int64_t i = 0; i < outer.count; ++i) {
    for (int64_t j = 0; j < middle.count; ++j) {
      const float* from = window.values(first + i * outer.from + j * middle.from,
                                        (inner.count - 1) * inner.from + 1);
      float* to = values_.data() + i * outer.to + j * middle.to;
      if (inner.to == 1 && inner.from == 1) {
        std::copy_n(from, inner.count, to);
      } else {
        for (int64_t k = 0; k < inner.count; ++k) to[k * inner.to] = from[k * inner.from];
      }
    }
  }
  const ByParity<Census> census =
      count_values({reinterpret_cast<const std::byte*>(values_.data()), std::ssize(values_)});
  if (census[0].non_finite + census[1].non_finite > 0) {
    fail("tensor {} in {} holds NaN or infinity; use an earlier save of the adapter", factor.name,
         factor.blob->name());
  }
}

bool have_same_values(const Factor& a, const Factor& b) {
  if (a.experts != b.experts || a.length != b.length || a.rank != b.rank) return false;
  const Range experts{0, a.experts};
  for (int64_t index = 0; index < a.length; index = indices_with(a, index).end()) {
    const Range indices = indices_with(a, index);
    if (FactorBlock(a, experts, indices) != FactorBlock(b, experts, indices)) return false;
  }
  return true;
}

std::shared_ptr<const FactorBlock> FactorCache::block(const Factor& factor, int64_t expert,
                                                      int64_t index) {
  const Range experts = experts_with(factor, expert);
  const Range indices = indices_with(factor, index);
  const int64_t values = experts.size * factor.rank * (indices.size + 2 * kCacheLine);
  const std::shared_ptr<Entry> entry =
      entry_for({factor.blob.get(),
                 {factor.offset, factor.length, factor.rank, factor.expert_step, factor.index_step,
                  factor.rank_step, experts.begin, indices.begin}},
                values * size_of(DType::kF32));
  const std::scoped_lock lock(entry->loading);
  if (!entry->block) entry->block = std::make_shared<FactorBlock>(factor, experts, indices);
  return entry->block;
}

std::shared_ptr<FactorCache::Entry> FactorCache::entry_for(const Key& key, int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = places_.find(key); found != places_.end()) {
    latest_first_.splice(latest_first_.begin(), latest_first_, found->second);
    return latest_first_.front();
  }
  while (!latest_first_.empty() && bytes_ + bytes > kCacheBytes) {
    bytes_ -= latest_first_.back()->bytes;
    places_.erase(latest_first_.back()->key);
    latest_first_.pop_back();
  }
  auto entry = std::make_shared<Entry>();
  entry->key = key;
  entry->bytes = bytes;
  bytes_ += bytes;
  latest_first_.push_front(entry);
  places_[key] = latest_first_.begin();
  return entry;
}

}  // namespace reloom

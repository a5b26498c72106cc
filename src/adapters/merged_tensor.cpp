#include "adapters/merged_tensor.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <random>
#include <utility>

#include "adapters/magnitudes.h"
#include "base/made_once.h"
#include "kernels/low_rank.h"
#include "plan/output_tensor.h"

namespace reloom {

namespace {

constexpr int64_t kValueBytes = sizeof(float);
// So many values stay in a core's cache between being gathered and being updated.
constexpr int64_t kSlabValues = 128 * kKiB;

// A line's products with a few random vectors show its norm, even where the ranks cancel out.
constexpr int64_t kProbes = 8;
// The vectors repeat after this many values. It is prime, so that no model's sizes share it.
constexpr int64_t kProbeLength = 4093;
using Probe = std::array<float, kProbes>;

const std::vector<Probe>& probes() {
  return made_once([] {
    std::vector<Probe> all(kProbeLength);
    std::minstd_rand random;  // NOLINT: a fixed seed, so that every run decides alike.
    // Uniform, with squares that sum to 1 on average.
    const double width = std::sqrt(12.0 / kProbes);
    for (Probe& probe : all) {
      for (float& value : probe) {
        value = static_cast<float>(
            (static_cast<double>(random()) / std::minstd_rand::modulus - 0.5) * width);
      }
    }
    return all;
  });
}

// For each step of the rank, the products of the factor with the probes.
std::vector<Probe> probed(const Factor& factor, int64_t expert, FactorCache& cache) {
  const std::vector<Probe>& table = probes();
  std::vector<Probe> products(static_cast<size_t>(factor.rank));
  for (int64_t first = 0; first < factor.length;) {
    const auto block = cache.block(factor, expert, first);
    const int64_t count =
        std::min(block->indices().end() - first, kProbeLength - first % kProbeLength);
    const Probe* along = &table[static_cast<size_t>(first % kProbeLength)];
    const float* values = block->at(expert, first);
    for (Probe& product : products) {
      Probe sums = product;
      for (int64_t index = 0; index < count; ++index) {
        for (size_t probe = 0; probe < sums.size(); ++probe) {
          sums[probe] += values[index] * along[index][probe];
        }
      }
      product = sums;
      values += block->stride();
    }
    first += count;
  }
  return products;
}

void add_product(FactorCache& cache, const Factor& by_line, const Factor& by_value, int64_t expert,
                 float scale, Range lines, Range values, std::byte* to) {
  const int64_t stride = values.size * kValueBytes;
  for (int64_t line = lines.begin; line < lines.end();) {
    const auto left = cache.block(by_line, expert, line);
    const int64_t count = intersect(lines, left->indices()).size;
    for (int64_t value = values.begin; value < values.end();) {
      const auto right = cache.block(by_value, expert, value);
      const int64_t length = intersect(values, right->indices()).size;
      add_low_rank({left->at(expert, line), left->stride(), right->at(expert, value),
                    right->stride(), by_line.rank, scale},
                   {to + (line - lines.begin) * stride + (value - values.begin) * kValueBytes,
                    stride, count, length});
      value += length;
    }
    line += count;
  }
}

class MergedKernel final : public FlatValues {
 public:
  MergedKernel(std::shared_ptr<MergeBase> base, Update update)
      : FlatValues(std::move(base), update.parameter, DType::kF32), update_(std::move(update)) {}

 private:
  void compute(Range all, std::byte* to) const override {
    if (!update_.magnitudes) gather(all, to);
    const int64_t length = update_.columns.length;
    std::vector<float> whole(update_.magnitudes ? static_cast<size_t>(length) : 0);
    for (int64_t at = all.begin; at < all.end();) {
      const int64_t row = at / length;
      const Range values{at % length, std::min(length - at % length, all.end() - at)};
      std::byte* part = to + (at - all.begin) * kValueBytes;
      if (update_.magnitudes) {
        std::byte* bytes = std::as_writable_bytes(std::span(whole)).data();
        gather({row * length, length}, bytes);
        add_update(row, {0, length}, bytes);
        set_length(whole, factors().value(update_.magnitudes->lengths, 0, row));
        std::memcpy(part, whole.data() + values.begin, values.size * kValueBytes);
      } else {
        add_update(row, values, part);
      }
      at += values.size;
    }
  }

  void add_update(int64_t row, Range values, std::byte* to) const {
    add_product(factors(), update_.rows, update_.columns, 0, update_.scale, {row, 1}, values, to);
  }

  Update update_;
};

class WithTrainedRows final : public FlatValues {
 public:
  WithTrainedRows(std::shared_ptr<MergeBase> base, TrainedRows rows)
      : FlatValues(std::move(base), rows.parameter, DType::kF32), values_(std::move(rows.values)) {
    for (const int64_t token : rows.tokens) places_.emplace(token, std::ssize(places_));
  }

 private:
  void compute(Range all, std::byte* to) const override {
    gather(all, to);
    const int64_t length = values_.rank;
    for (auto row = places_.lower_bound(all.begin / length);
         row != places_.end() && row->first * length < all.end(); ++row) {
      const auto block = factors().block(values_, 0, row->second);
      const Range part = intersect(all, {row->first * length, length});
      for (int64_t at = part.begin; at < part.end(); ++at) {
        std::memcpy(to + (at - all.begin) * kValueBytes,
                    block->at(0, row->second) + at % length * block->stride(), kValueBytes);
      }
    }
  }

  Factor values_;
  std::map<int64_t, int64_t> places_;  // By token.
};

}  // namespace

BlobPtr merged_kernel(std::shared_ptr<MergeBase> base, Update update) {
  return std::make_shared<MergedKernel>(std::move(base), std::move(update));
}

BlobPtr with_trained_rows(std::shared_ptr<MergeBase> base, TrainedRows rows) {
  return std::make_shared<WithTrainedRows>(std::move(base), std::move(rows));
}

StackedLines::StackedLines(const StoredTensor& tensor)
    : has_experts(tensor.pieces.front().along[kExpert].axis != Along::kNowhere),
      is_matrix(tensor.pieces.front().along[kColumn].axis != Along::kNowhere),
      are_rows(is_matrix && !tensor.pieces.front().transposed()),
      experts(has_experts ? tensor.shape[0] : 1),
      lines(is_matrix ? tensor.shape[tensor.shape.size() - 2] : 1),
      length(tensor.shape.back()) {}

Box StackedLines::box(int64_t expert, Range some_lines, Range values) const {
  Box result;
  const auto add_axis = [&](Range range) {
    result.origin.push_back(range.begin);
    result.shape.push_back(range.size);
  };
  if (has_experts) add_axis({expert, 1});
  if (is_matrix) add_axis(some_lines);
  add_axis(values);
  return result;
}

MergedTensor::MergedTensor(std::shared_ptr<MergeBase> base, StoredTensor tensor,
                           std::vector<Update> updates)
    : Blob(tensor.name, checked_mul(volume(tensor.shape), kValueBytes)),
      base_(std::move(base)),
      stored_(std::move(tensor)),
      stack_(stored_),
      updates_(std::move(updates)),
      by_expert_(static_cast<size_t>(stack_.experts)) {
  for (const Update& update : updates_) {
    std::fill_n(by_expert_.begin() + update.experts.begin, update.experts.size, &update);
  }
}

void MergedTensor::settle(const Runner* runner) const { base_->settle(runner); }

const Source& MergedTensor::base() const { return base_->source(); }

void MergedTensor::read_checked(int64_t offset, std::span<std::byte> out) const {
  const int64_t length = stack_.length;
  const int64_t end = values_read(*this, DType::kF32, offset, out).end();
  std::byte* to = out.data();
  for (int64_t at = offset / kValueBytes; at < end;) {
    const int64_t expert = at / length / stack_.lines;
    Range lines{at / length % stack_.lines, 1};
    const Range values{at % length, std::min(length - at % length, end - at)};
    if (values.size == length) {
      lines.size = std::clamp(std::min(end - at, kSlabValues) / length, int64_t{1},
                              stack_.lines - lines.begin);
    }
    if (const Update* update = update_of(expert); update != nullptr && update->magnitudes) {
      read_rescaled(*update->magnitudes, expert, lines, values, to);
    } else {
      read_sum(expert, lines, values, to);
    }
    at += lines.size * values.size;
    to += lines.size * values.size * kValueBytes;
  }
}

void MergedTensor::read_sum(int64_t expert, Range lines, Range values, std::byte* to) const {
  base_->gather([&](Worker& worker) {
    worker.requests.clear();
    OutputTensor{&stored_, DType::kF32}.request(stack_.box(expert, lines, values), to,
                                                worker.requests);
    worker.gatherer.gather(worker.requests);
  });
  if (updates(expert)) add_update(expert, lines, values, to);
}

void MergedTensor::read_rescaled(const Magnitudes& magnitudes, int64_t expert, Range lines,
                                 Range values, std::byte* to) const {
  const Update& update = *update_of(expert);
  const int64_t own = expert - update.experts.begin + update.first_expert;
  const Range needed = magnitudes.of_columns ? values : Range{0, stack_.length};
  const float* scales = magnitudes.of_columns ? column_scales(magnitudes).data() : nullptr;
  std::vector<float> sums(static_cast<size_t>(lines.size * needed.size));
  read_sum(expert, lines, needed, std::as_writable_bytes(std::span(sums)).data());
  for (int64_t index = 0; index < lines.size; ++index) {
    const std::span<float> line = std::span(sums).subspan(index * needed.size, needed.size);
    if (scales == nullptr) {
      set_length(line, base_->factors().value(magnitudes.lengths, own, lines.begin + index));
    } else {
      std::transform(line.begin(), line.end(), scales + values.begin, line.begin(),
                     std::multiplies{});
    }
    std::memcpy(to + index * values.size * kValueBytes, line.data() + (values.begin - needed.begin),
                values.size * kValueBytes);
  }
}

const std::vector<float>& MergedTensor::column_scales(const Magnitudes& magnitudes) const {
  const std::scoped_lock lock(measuring_.mutex());
  if (!column_scales_.empty()) return column_scales_;
  const int64_t length = stack_.length;
  const int64_t step = std::max<int64_t>(kSlabValues / length, 1);
  std::vector<double> squares(static_cast<size_t>(length));
  std::vector<float> sums;
  for (int64_t first = 0; first < stack_.lines; first += step) {
    const Range lines = intersect({0, stack_.lines}, {first, step});
    sums.resize(static_cast<size_t>(lines.size * length));
    read_sum(0, lines, {0, length}, std::as_writable_bytes(std::span(sums)).data());
    add_squares(sums, squares);
  }
  std::vector<float> scales(squares.size());
  for (int64_t column = 0; column < length; ++column) {
    scales[column] =
        scale_to(base_->factors().value(magnitudes.lengths, 0, column), squares[column]);
  }
  column_scales_ = std::move(scales);
  return column_scales_;
}

void MergedTensor::add_update(int64_t expert, Range lines, Range values, std::byte* to) const {
  const Update& update = *update_of(expert);
  const int64_t own = expert - update.experts.begin + update.first_expert;
  const Factor& by_line = stack_.are_rows ? update.rows : update.columns;
  const Factor& by_value = stack_.are_rows ? update.columns : update.rows;
  add_product(base_->factors(), by_line, by_value, own, update.scale, lines, values, to);
}

std::vector<double> MergedTensor::update_energies(int64_t expert) const {
  const Update& update = *update_of(expert);
  const int64_t own = expert - update.experts.begin + update.first_expert;
  const Factor& by_line = stack_.are_rows ? update.rows : update.columns;
  const std::vector<Probe> products =
      probed(stack_.are_rows ? update.columns : update.rows, own, base_->factors());
  std::vector<double> energies(static_cast<size_t>(stack_.lines));
  std::vector<float> seen;  // As [probe, line].
  for (int64_t first = 0; first < stack_.lines;) {
    const auto block = base_->factors().block(by_line, own, first);
    const int64_t count = std::min(block->indices().end() - first, kSlabValues / kProbes);
    seen.assign(static_cast<size_t>(kProbes * count), 0);
    add_low_rank({products.front().data(), kProbes, block->at(own, first), block->stride(),
                  by_line.rank, update.scale},
                 {reinterpret_cast<std::byte*>(seen.data()), count * kValueBytes, kProbes, count});
    for (int64_t probe = 0; probe < kProbes; ++probe) {
      for (int64_t line = 0; line < count; ++line) {
        const double product = seen[probe * count + line];
        energies[first + line] += product * product;
      }
    }
    first += count;
  }
  return energies;
}

}  // namespace reloom

#include "adapters/merged_tensor.h"

#include <array>
#include <atomic>
#include <cmath>
#include <exception>
#include <random>
#include <shared_mutex>

#include "base/fork.h"
#include "base/made_once.h"
#include "kernels/low_rank.h"
#include "plan/output_tensor.h"
#include "source/flat.h"
#include "source/worker_pool.h"

namespace reloom {

// It outlives any one operation, and several may use it at once.
class MergeBase {
 public:
  explicit MergeBase(std::shared_ptr<const Source> source)
      : source_(std::move(source)), reader_(*source_), pool_(reader_) {}

  [[nodiscard]] const Source& source() const { return *source_; }
  FactorCache& factors() { return factors_; }

  // Calls action(worker).
  template <typename Action>
  void gather(const Action& action) {
    const std::shared_lock lock(reading_.mutex());
    unsettled_ = true;
    Worker worker = pool_.take();
    noting_failure([&] { action(worker); });
    pool_.give_back(std::move(worker));
  }

  void settle(const Runner* runner) {
    if (!unsettled_) return;
    const std::scoped_lock lock(reading_.mutex());
    if (failure_) std::rethrow_exception(failure_);
    noting_failure([&] { reader_.settle(runner); });
    unsettled_ = false;
  }

 private:
  // Only the read that completes a damaged record hears of it, and that may be another operation's.
  template <typename Action>
  void noting_failure(const Action& action) {
    try {
      action();
    } catch (const Cancelled&) {
      throw;
    } catch (const Error&) {
      const std::scoped_lock lock(failing_);
      failure_ = std::current_exception();
      throw;
    }
  }

  std::shared_ptr<const Source> source_;
  CheckedReader reader_;
  WorkerPool pool_;
  FactorCache factors_;
  Turns<std::shared_mutex> reading_;
  std::atomic<bool> unsettled_ = false;
  ForkSafeMutex failing_;
  std::exception_ptr failure_;
};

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

// The range of values that a read covers.
Range values_read(const Blob& blob, int64_t offset, std::span<std::byte> out) {
  if (offset % kValueBytes != 0 || std::ssize(out) % kValueBytes != 0) {
    fail("internal error: {} was read from within a value", blob.name());
  }
  return {offset / kValueBytes, std::ssize(out) / kValueBytes};
}

class MergedKernel final : public Blob {
 public:
  MergedKernel(std::shared_ptr<MergeBase> base, Update update)
      : Blob(base->source().model()[update.parameter].name + " (merged)",
             update.rows.length * update.columns.length * kValueBytes),
        base_(std::move(base)),
        update_(std::move(update)) {}

  void settle(const Runner* runner) const override { base_->settle(runner); }

 private:
  void read_checked(int64_t offset, std::span<std::byte> out) const override {
    const Range all = values_read(*this, offset, out);
    base_->gather([&](Worker& worker) {
      gather_flat(worker, base_->source().model(), update_.parameter, all, DType::kF32, out.data());
    });
    const int64_t length = update_.columns.length;
    for (int64_t at = all.begin; at < all.end();) {
      const Range values{at % length, std::min(length - at % length, all.end() - at)};
      add_product(base_->factors(), update_.rows, update_.columns, 0, update_.scale,
                  {at / length, 1}, values, out.data() + (at - all.begin) * kValueBytes);
      at += values.size;
    }
  }

  std::shared_ptr<MergeBase> base_;
  Update update_;
};

}  // namespace

BlobPtr merged_kernel(std::shared_ptr<MergeBase> base, Update update) {
  return std::make_shared<MergedKernel>(std::move(base), std::move(update));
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

std::shared_ptr<MergeBase> make_merge_base(std::shared_ptr<const Source> source) {
  return std::make_shared<MergeBase>(std::move(source));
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
  const int64_t end = values_read(*this, offset, out).end();
  std::byte* to = out.data();
  for (int64_t at = offset / kValueBytes; at < end;) {
    const int64_t expert = at / length / stack_.lines;
    Range lines{at / length % stack_.lines, 1};
    const Range values{at % length, std::min(length - at % length, end - at)};
    if (values.size == length) {
      lines.size = std::clamp(std::min(end - at, kSlabValues) / length, int64_t{1},
                              stack_.lines - lines.begin);
    }
    base_->gather([&](Worker& worker) {
      worker.requests.clear();
      OutputTensor{&stored_, DType::kF32}.request(stack_.box(expert, lines, values), to,
                                                  worker.requests);
      worker.gatherer.gather(worker.requests);
    });
    if (updates(expert)) add_update(expert, lines, values, to);
    at += lines.size * values.size;
    to += lines.size * values.size * kValueBytes;
  }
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

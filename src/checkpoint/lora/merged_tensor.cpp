#include "checkpoint/lora/merged_tensor.h"

#include <atomic>
#include <exception>
#include <shared_mutex>

#include "kernels/low_rank.h"
#include "plan/output_tensor.h"
#include "plan/worker_pool.h"

namespace reloom {

// It outlives any one operation, and several may use it at once.
class MergeBase {
 public:
  explicit MergeBase(std::shared_ptr<const Source> source)
      : source_(std::move(source)), reader_(*source_), pool_(reader_) {}

  FactorCache& factors() { return factors_; }

  void gather(const OutputTensor& tensor, const Box& box, std::byte* out) {
    const std::shared_lock lock(reading_.mutex());
    unsettled_ = true;
    Worker worker = pool_.take();
    worker.requests.clear();
    tensor.request(box, out, worker.requests);
    noting_failure([&] { worker.gatherer.gather(worker.requests); });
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

class MergedBlob final : public Blob {
 public:
  MergedBlob(std::shared_ptr<MergeBase> base, StoredTensor tensor, std::vector<Update> updates)
      : Blob(tensor.name, checked_mul(volume(tensor.shape), kValueBytes)),
        base_(std::move(base)),
        stored_(std::move(tensor)),
        tensor_{&stored_, Plane::kValues, DType::kF32},
        updates_(std::move(updates)) {
    const Piece& piece = stored_.pieces.front();
    has_experts_ = piece.along[kExpert].axis != Along::kNowhere;
    is_matrix_ = piece.along[kColumn].axis != Along::kNowhere;
    lines_are_rows_ = is_matrix_ && !piece.transposed();
    lines_ = is_matrix_ ? stored_.shape[stored_.shape.size() - 2] : 1;
    by_expert_.resize(static_cast<size_t>(piece.region[kExpert].size));
    for (const Update& update : updates_) {
      std::fill_n(by_expert_.begin() + update.experts.begin, update.experts.size, &update);
    }
  }

  void settle(const Runner* runner) const override { base_->settle(runner); }

 private:
  void read_checked(int64_t offset, std::span<std::byte> out) const override {
    if (offset % kValueBytes != 0 || std::ssize(out) % kValueBytes != 0) {
      fail("internal error: {} was read from within a value", name());
    }
    const int64_t length = stored_.shape.back();
    const int64_t end = (offset + std::ssize(out)) / kValueBytes;
    std::byte* to = out.data();
    for (int64_t at = offset / kValueBytes; at < end;) {
      Range lines{at / length % lines_, 1};
      const Range values{at % length, std::min(length - at % length, end - at)};
      if (values.size == length) {
        lines.size =
            std::clamp(std::min(end - at, kSlabValues) / length, int64_t{1}, lines_ - lines.begin);
      }
      compute(at / length / lines_, lines, values, to);
      at += lines.size * values.size;
      to += lines.size * values.size * kValueBytes;
    }
  }

  void compute(int64_t expert, Range lines, Range values, std::byte* to) const {
    Box box;
    const auto add_axis = [&](Range range) {
      box.origin.push_back(range.begin);
      box.shape.push_back(range.size);
    };
    if (has_experts_) add_axis({expert, 1});
    if (is_matrix_) add_axis(lines);
    add_axis(values);
    base_->gather(tensor_, box, to);
    if (const Update* update = by_expert_[static_cast<size_t>(expert)]) {
      add(*update, expert - update->experts.begin, lines, values, to);
    }
  }

  void add(const Update& update, int64_t expert, Range lines, Range values, std::byte* to) const {
    const Factor& by_line = lines_are_rows_ ? update.rows : update.columns;
    const Factor& by_value = lines_are_rows_ ? update.columns : update.rows;
    const int64_t stride = values.size * kValueBytes;
    for (int64_t line = lines.begin; line < lines.end();) {
      const auto left = base_->factors().block(by_line, expert, line);
      const int64_t count = intersect(lines, left->indices()).size;
      for (int64_t value = values.begin; value < values.end();) {
        const auto right = base_->factors().block(by_value, expert, value);
        const int64_t length = intersect(values, right->indices()).size;
        add_low_rank({left->at(expert, line), left->stride(), right->at(expert, value),
                      right->stride(), by_line.rank, update.scale},
                     {to + (line - lines.begin) * stride + (value - values.begin) * kValueBytes,
                      stride, count, length});
        value += length;
      }
      line += count;
    }
  }

  std::shared_ptr<MergeBase> base_;
  StoredTensor stored_;
  OutputTensor tensor_;
  std::vector<Update> updates_;
  std::vector<const Update*> by_expert_;
  bool has_experts_ = false;
  bool is_matrix_ = false;
  bool lines_are_rows_ = false;
  int64_t lines_ = 1;  // Of each expert.
};

}  // namespace

std::shared_ptr<MergeBase> make_merge_base(std::shared_ptr<const Source> source) {
  return std::make_shared<MergeBase>(std::move(source));
}

BlobPtr merged_blob(std::shared_ptr<MergeBase> base, StoredTensor tensor,
                    std::vector<Update> updates) {
  return std::make_shared<MergedBlob>(std::move(base), std::move(tensor), std::move(updates));
}

}  // namespace reloom

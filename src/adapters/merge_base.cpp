#include "adapters/merge_base.h"

#include <mutex>
#include <utility>

#include "source/flat.h"

namespace reloom {

MergeBase::MergeBase(std::shared_ptr<const Source> source)
    : source_(std::move(source)), reader_(*source_), pool_(reader_) {}

void MergeBase::gather(const std::function<void(Worker&)>& action) {
  const std::shared_lock lock(reading_.mutex());
  unsettled_ = true;
  Worker worker = pool_.take();
  noting_failure([&] { action(worker); });
  pool_.give_back(std::move(worker));
}

void MergeBase::settle(const Runner* runner) {
  if (!unsettled_) return;
  const std::scoped_lock lock(reading_.mutex());
  if (failure_) std::rethrow_exception(failure_);
  noting_failure([&] { reader_.settle(runner); });
  unsettled_ = false;
}

// Only the read that completes a damaged record hears of it, and that may be another operation's.
void MergeBase::noting_failure(const std::function<void()>& action) {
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

Range values_read(const Blob& blob, DType dtype, int64_t offset, std::span<const std::byte> out) {
  const int64_t each = size_of(dtype);
  if (offset % each != 0 || std::ssize(out) % each != 0) {
    fail("internal error: {} was read from within a value", blob.name());
  }
  return {offset / each, std::ssize(out) / each};
}

FlatValues::FlatValues(std::shared_ptr<MergeBase> base, size_t parameter, DType dtype)
    : Blob(base->source().model()[parameter].name,
           checked_mul(base->source().model()[parameter].values(), size_of(dtype))),
      base_(std::move(base)),
      parameter_(parameter),
      dtype_(dtype) {}

void FlatValues::gather(Range values, std::byte* to) const {
  base_->gather([&](Worker& worker) {
    gather_flat(worker, base_->source().model(), parameter_, values, dtype_, to);
  });
}

void FlatValues::read_checked(int64_t offset, std::span<std::byte> out) const {
  compute(values_read(*this, dtype_, offset, out), out.data());
}

}  // namespace reloom

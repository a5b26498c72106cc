#pragma once

#include <atomic>
#include <cstddef>
#include <exception>
#include <functional>
#include <memory>
#include <shared_mutex>
#include <span>

#include "adapters/factor.h"
#include "base/fork.h"
#include "source/worker_pool.h"

namespace reloom {

// A source, as the tensors that are computed from it share it. It outlives any one operation, and
// several may use it at once.
class MergeBase {
 public:
  explicit MergeBase(std::shared_ptr<const Source> source);

  [[nodiscard]] const Source& source() const { return *source_; }
  FactorCache& factors() { return factors_; }

  void gather(const std::function<void(Worker&)>& action);
  void settle(const Runner* runner);

 private:
  void noting_failure(const std::function<void()>& action);

  std::shared_ptr<const Source> source_;
  CheckedReader reader_;
  WorkerPool pool_;
  FactorCache factors_;
  Turns<std::shared_mutex> reading_;
  std::atomic<bool> unsettled_ = false;
  ForkSafeMutex failing_;
  std::exception_ptr failure_;
};

// The range of values that a read of `blob` covers.
Range values_read(const Blob& blob, DType dtype, int64_t offset, std::span<const std::byte> out);

// A parameter's values in row-major order, which a subclass may change.
class FlatValues : public Blob {
 public:
  FlatValues(std::shared_ptr<MergeBase> base, size_t parameter, DType dtype);

  void settle(const Runner* runner) const final { base_->settle(runner); }

 protected:
  [[nodiscard]] FactorCache& factors() const { return base_->factors(); }
  void gather(Range values, std::byte* to) const;

 private:
  virtual void compute(Range values, std::byte* to) const { gather(values, to); }
  void read_checked(int64_t offset, std::span<std::byte> out) const final;

  std::shared_ptr<MergeBase> base_;
  size_t parameter_;
  DType dtype_;
};

}  // namespace reloom

#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "live/delivery_holders.h"
#include "live/delivery_shares.h"

namespace reloom {

// A box of one weight's values, on whole blocks, that one rank gathers and casts or encodes.
struct Job {
  size_t number = 0;
  size_t step = 0;
  size_t weight = 0;
  Box box;
  int rank = 0;
  // A rank's jobs in a step go in batches of about a bucket. No bundle spans two.
  int batch = 0;
  bool shared = false;  // Other ranks hold some of its values.
  size_t first_parcel = 0;
  size_t parcel_count = 0;
};

// A job's part of one served tensor, of which each worker holds all or none. It is row-major.
struct Parcel {
  size_t number = 0;
  size_t tensor = 0;
  Box box;
  int64_t bytes = 0;
  size_t bundle = 0;
  int64_t offset = 0;  // Among its bundle's bytes.
};

// Parcels with one sender and the same receivers. They are sent once, and relayed along a chain.
struct Bundle {
  size_t number = 0;
  size_t step = 0;
  int batch = 0;
  int sender = 0;
  size_t audience = 0;  // Among those of the Shares.
  int64_t bytes = 0;
  std::vector<size_t> parcels{};
};

class DeliveryPlan {
 public:
  // `holders` gives each shard's ranks, `shares` each class's as Shares reads it, and `workers`
  // each worker's class. With no shares, one worker holds everything.
  DeliveryPlan(std::shared_ptr<const Delivery> delivery, std::vector<std::vector<int>> holders,
               std::span<const std::string> shares, std::vector<size_t> workers,
               int64_t bucket_size);
  DeliveryPlan(const DeliveryPlan&) = delete;
  DeliveryPlan& operator=(const DeliveryPlan&) = delete;
  ~DeliveryPlan() = default;

  // Whole layers, up to a bucket for any worker, or else one layer.
  struct Step {
    std::vector<size_t> tensors{};
    Range jobs{0, 0};
    Range bundles{0, 0};  // By batch, sender and audience.
  };

  [[nodiscard]] const Delivery& delivery() const { return *delivery_; }
  [[nodiscard]] const Shares& shares() const { return shares_; }
  [[nodiscard]] const std::vector<Step>& steps() const { return steps_; }
  // Some have no parcels: those that no worker wants, where their matrix's peak is needed.
  [[nodiscard]] const std::deque<Job>& jobs() const { return jobs_; }
  [[nodiscard]] Parcel parcel(size_t number) const;
  [[nodiscard]] const std::deque<Bundle>& bundles() const { return bundles_; }
  [[nodiscard]] int rank_count() const { return holders_.rank_count(); }

  // The workers that get a bundle, in ascending order. Each relays it to the next, so none sends
  // more than it receives.
  [[nodiscard]] const std::vector<size_t>& chain(const Bundle& bundle) const {
    return chains_[bundle.audience];
  }
  [[nodiscard]] const std::vector<size_t>& classes(const Bundle& bundle) const {
    return shares_.audiences()[bundle.audience];
  }
  // Null unless ranks gather the job's values for the Packer.
  [[nodiscard]] const OutputTensor* gathered(const Job& job) const;
  [[nodiscard]] std::vector<Supply> supplies(const Job& job) const;
  // The matrix that it lies in, if its largest magnitude is needed.
  [[nodiscard]] std::optional<size_t> peak_of(const Job& job) const;
  // For each of its classes: the parcel's share of the digest that such a worker should find.
  [[nodiscard]] std::vector<std::uint64_t> digests(const Parcel& parcel,
                                                   std::span<const std::byte> bytes) const;

 private:
  class Builder;
  // There may be millions, so their boxes are worked out when they are asked for.
  struct ParcelPlace {
    size_t job = 0;
    size_t tensor = 0;
    const Box* part = nullptr;  // Of the Shares.
    size_t bundle = 0;
    int64_t offset = 0;
  };

  std::shared_ptr<const Delivery> delivery_;
  Holders holders_;
  Shares shares_;
  std::vector<size_t> workers_;
  std::vector<std::vector<size_t>> chains_;  // By audience.
  std::vector<Step> steps_;
  std::deque<Job> jobs_;
  std::deque<ParcelPlace> parcels_;
  std::deque<Bundle> bundles_;
};

// Whether a job gives a tensor its cells. Those that a whole matrix shares go with its first job.
bool starts_cells(const OutputTensor& tensor, const Box& job);

}  // namespace reloom

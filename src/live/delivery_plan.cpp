#include "live/delivery_plan.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "live/delivery_boxes.h"

namespace reloom {
namespace {

constexpr int64_t kLargestJob = 8 * kMiB;
constexpr int64_t kJobsInBucket = 16;
constexpr int64_t kParcelAlignment = 16;

}  // namespace

class DeliveryPlan::Builder {
 public:
  Builder(DeliveryPlan& plan, int64_t bucket_size)
      : plan_(plan),
        delivery_(plan.delivery()),
        bucket_size_(bucket_size),
        job_bytes_(std::clamp<int64_t>(bucket_size / kJobsInBucket, 1, kLargestJob)),
        loads_(static_cast<size_t>(plan.rank_count())) {}

  void build() {
    std::vector<int64_t> taken(plan_.shares_.classes());
    for (size_t layer = 0; layer < delivery_.layers().size(); ++layer) {
      const std::vector<size_t> tensors = delivery_.tensors_of(layer);
      const std::vector<int64_t> more = bytes_by_class(tensors);
      std::ranges::transform(taken, more, taken.begin(), std::plus());
      if (layer == 0 || (std::ranges::max(taken) > bucket_size_ && taken != more)) {
        close_step();
        plan_.steps_.push_back({.jobs = {std::ssize(plan_.jobs_), 0}});
        taken = more;
      }
      std::vector<size_t>& all = plan_.steps_.back().tensors;
      all.insert(all.end(), tensors.begin(), tensors.end());
      for (const size_t weight : delivery_.layers()[layer]) {
        for (const auto& plot : plan_.holders_.plots(delivery_.weights()[weight], job_bytes_)) {
          add_job(weight, plot);
        }
      }
    }
    close_step();
  }

 private:
  struct Load {
    int64_t in_step = 0;
    int64_t in_all = 0;
    int64_t in_batch = 0;
    int batch = 0;
  };

  [[nodiscard]] int64_t bytes_in(size_t tensor, const Box& box) const {
    return delivery_.tensors()[tensor].bytes(box);
  }

  [[nodiscard]] std::vector<int64_t> bytes_by_class(std::span<const size_t> tensors) const {
    const Shares& shares = plan_.shares_;
    std::vector<int64_t> bytes(shares.classes());
    for (const size_t tensor : tensors) {
      for (const auto& [box, audience] : shares.parts(tensor)) {
        for (const size_t share : shares.audiences()[audience]) {
          bytes[share] += bytes_in(tensor, box);
        }
      }
    }
    return bytes;
  }

  void add_job(size_t index, const Holders::Plot& plot) {
    const ServedWeight& weight = delivery_.weights()[index];
    const size_t first = plan_.parcels_.size();
    std::vector<std::pair<size_t, int64_t>> parcels;  // The audience and the bytes of each.
    int64_t bytes = 0;
    for (size_t tensor = weight.first; tensor < weight.first + weight.count; ++tensor) {
      if (!starts_cells(delivery_.arrangement().tensors()[tensor], plot.box)) continue;
      const std::optional<Box> made = delivery_.served_box(tensor, plot.box);
      if (!made) fail("tensor {} cannot be sent in parts", delivery_.tensors()[tensor].name);
      for (const Shares::Part& part : plan_.shares_.parts(tensor)) {
        const std::optional<Box> box = overlap(*made, part.box);
        if (!box) continue;
        plan_.parcels_.push_back({plan_.jobs_.size(), tensor, &part.box});
        bytes += parcels.emplace_back(part.audience, bytes_in(tensor, *box)).second;
      }
    }
    if (parcels.empty() && !weight.first_peak) return;
    // Steps follow each other, so what counts first is that each is spread evenly.
    const int rank = std::ranges::min(plot.ranks, {}, [&](int each) {
      const Load& load = loads_[static_cast<size_t>(each)];
      return std::pair(load.in_step, load.in_all);
    });
    const int batch = charge(loads_[static_cast<size_t>(rank)], bytes);
    plan_.jobs_.push_back({plan_.jobs_.size(), plan_.steps_.size() - 1, index, plot.box, rank,
                           batch, plot.shared, first, parcels.size()});
    for (size_t number = first; const auto& [audience, size] : parcels) {
      Bundle& bundle = open_[{batch, rank, audience}];
      const int64_t offset = round_up(bundle.bytes, kParcelAlignment);
      plan_.parcels_[number].offset = offset;
      bundle.bytes = offset + size;
      bundle.parcels.push_back(number++);
    }
  }

  // Gives the batch.
  int charge(Load& load, int64_t bytes) const {
    if (load.in_batch > 0 && load.in_batch + bytes > bucket_size_) {
      ++load.batch;
      load.in_batch = 0;
    }
    for (int64_t* sum : {&load.in_step, &load.in_all, &load.in_batch}) *sum += bytes;
    return load.batch;
  }

  void close_step() {
    if (plan_.steps_.empty()) return;
    Step& step = plan_.steps_.back();
    step.jobs.size = std::ssize(plan_.jobs_) - step.jobs.begin;
    step.bundles = {std::ssize(plan_.bundles_), std::ssize(open_)};
    for (auto& [key, bundle] : open_) {
      std::tie(bundle.batch, bundle.sender, bundle.audience) = key;
      bundle.number = plan_.bundles_.size();
      bundle.step = plan_.steps_.size() - 1;
      for (const size_t parcel : bundle.parcels) plan_.parcels_[parcel].bundle = bundle.number;
      plan_.bundles_.push_back(std::move(bundle));
    }
    open_.clear();
    for (Load& load : loads_) load = {.in_all = load.in_all};
  }

  DeliveryPlan& plan_;
  const Delivery& delivery_;
  int64_t bucket_size_;
  int64_t job_bytes_;
  std::vector<Load> loads_;  // By rank.
  // The step's bundles, by batch, sender and audience.
  std::map<std::tuple<int, int, size_t>, Bundle> open_;
};

DeliveryPlan::DeliveryPlan(std::shared_ptr<const Delivery> delivery,
                           std::vector<std::vector<int>> holders,
                           std::span<const std::string> shares, std::vector<size_t> workers,
                           int64_t bucket_size)
    : delivery_(std::move(delivery)),
      holders_(*delivery_, std::move(holders)),
      shares_(delivery_->tensors(), shares),
      workers_(std::move(workers)) {
  if (bucket_size < 1) fail("a bucket must be allowed at least one byte");
  if (shares.empty() && workers_.empty()) workers_ = {0};
  for (const size_t share : workers_) {
    if (share >= shares_.classes()) fail("a worker has share {} of {}", share, shares_.classes());
  }
  for (size_t share = 0; share < shares_.classes(); ++share) {
    if (std::ranges::count(workers_, share) == 0) fail("no worker has share {}", share);
  }
  for (const std::vector<size_t>& classes : shares_.audiences()) {
    std::vector<size_t>& chain = chains_.emplace_back();
    for (size_t worker = 0; worker < workers_.size(); ++worker) {
      if (std::ranges::binary_search(classes, workers_[worker])) chain.push_back(worker);
    }
  }
  Builder(*this, bucket_size).build();
}

Parcel DeliveryPlan::parcel(size_t number) const {
  const auto& [job, tensor, part, bundle, offset] = parcels_.at(number);
  const Box made = delivery_->served_box(tensor, jobs_[job].box).value_or(*part);
  const Box box = overlap(made, *part).value_or(*part);
  return {number, tensor, box, delivery_->tensors()[tensor].bytes(box), bundle, offset};
}

const OutputTensor* DeliveryPlan::gathered(const Job& job) const {
  const std::optional<OutputTensor>& values = delivery_->weights()[job.weight].values;
  return values && delivery_->exchange() != nullptr ? &*values : nullptr;
}

std::vector<Supply> DeliveryPlan::supplies(const Job& job) const {
  const OutputTensor* values = gathered(job);
  if (values == nullptr) return {};
  return holders_.supplies(*values, job.box, job.rank, job.number);
}

std::optional<size_t> DeliveryPlan::peak_of(const Job& job) const {
  const ServedWeight& weight = delivery_->weights()[job.weight];
  if (!weight.first_peak) return std::nullopt;
  const Dims& shape = delivery_->arrangement().tensors()[weight.first].stored->shape;
  return *weight.first_peak + static_cast<size_t>(matrix_at(shape, job.box.origin));
}

std::vector<std::uint64_t> DeliveryPlan::digests(const Parcel& parcel,
                                                 std::span<const std::byte> bytes) const {
  const ServedTensor& tensor = delivery_->tensors()[parcel.tensor];
  std::map<DType, std::uint64_t> known;
  std::vector<std::uint64_t> digests;
  for (const size_t share : classes(bundles_[parcel.bundle])) {
    const DType held = shares_.held_dtype(share, parcel.tensor);
    const auto [digest, is_new] = known.try_emplace(held);
    if (is_new) digest->second = digest_box(bytes, tensor.dtype, held, parcel.box, tensor.shape);
    digests.push_back(digest->second);
  }
  return digests;
}

bool starts_cells(const OutputTensor& tensor, const Box& job) {
  return !tensor.encodes ||
         (tensor.starts_cells(job) && job.origin.back() % tensor.grid.block.columns == 0);
}

}  // namespace reloom

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "adapters/factor_stack.h"
#include "base/text.h"
#include "verify/adapters.h"
#include "verify/causes.h"
#include "verify/low_rank_products.h"

namespace reloom {
namespace {

// Of an update's norm: what f32 loses when a scale is multiplied into a factor, with room to spare.
constexpr double kSameUpdate = 4e-7;

bool are_within(const ProductSums& sums, double tolerance) {
  return sums.apart <= tolerance * tolerance * std::max(sums.aa, sums.bb);
}

// What rounding its factors may have done to it.
double precision_of(const ExpertUpdate& product) {
  const auto has = [&](DType dtype) {
    return product.rows->dtype == dtype || product.columns->dtype == dtype;
  };
  if (has(DType::kBF16)) return 0x1p-7;
  return has(DType::kF16) ? 0x1p-10 : kSameUpdate;
}

class UpdateComparison {
 public:
  UpdateComparison(const AdapterSide& a, const AdapterSide& b, const Model& model, size_t index,
                   FactorCache& cache)
      : a_(a), b_(b), model_(model), index_(index), parameter_(model[index]), cache_(cache) {}

  std::optional<Finding> compare() {
    for (int64_t expert = 0; expert < parameter_.size[kExpert]; ++expert) measure(expert);
    if (differing_.empty()) return compare_magnitudes();
    if (total_.aa == 0 || total_.bb == 0) {
      const std::string_view side = total_.aa == 0 ? "second" : "first";
      // Only Megatron trains it, and no loader of adapters runs it.
      return finding(parameter_.is_mtp() ? cause::kSetAside : cause::kMissing,
                     fmt::format("only the {} adapter changes it", side));
    }
    const double apart = std::sqrt(total_.apart / std::max(total_.aa, total_.bb));
    const double ratio = total_.ab / total_.aa;
    const double unexplained = std::sqrt(std::max(1 - ratio * total_.ab / total_.bb, 0.0));
    if (unexplained <= precision_ && unexplained < apart / 4) {
      return finding(cause::kScaled,
                     fmt::format("the second's update is {:.6g} times the first's", ratio));
    }
    if (apart <= precision_) {
      return finding(cause::kRounded, fmt::format("the updates differ by {:.2g} of their size, as "
                                                  "if the factors were rounded",
                                                  apart));
    }
    if (auto misplaced = find_misplacement()) return misplaced;
    return finding(
        cause::kChanged,
        fmt::format("the updates differ by {:.3g} of their size, with a cosine of {:.3f}", apart,
                    total_.ab / std::sqrt(total_.aa * total_.bb)));
  }

 private:
  [[nodiscard]] const Update* update_in(const AdapterSide& side, int64_t expert) const {
    return side.changes().update(side.index_of(parameter_), expert);
  }

  [[nodiscard]] std::optional<ExpertUpdate> product_in(const AdapterSide& side, size_t parameter,
                                                       int64_t expert) const {
    const Update* update = side.changes().update(side.index_of(model_[parameter]), expert);
    if (update == nullptr) return std::nullopt;
    return ExpertUpdate{&update->rows, &update->columns, factors_expert(*update, expert),
                        update->scale};
  }

  void measure(int64_t expert) {
    const std::optional<ExpertUpdate> ours = product_in(a_, index_, expert);
    const std::optional<ExpertUpdate> theirs = product_in(b_, index_, expert);
    ProductSums sums;
    if (ours && theirs) {
      if (have_same_terms(*ours, *theirs, cache_)) return;
      sums = measure_products(*ours, *theirs, cache_);
      // Factors of one dtype that differ a little were trained on, and not rounded.
      const double first = precision_of(*ours);
      const double second = precision_of(*theirs);
      if (first != second) precision_ = std::max({precision_, first, second});
    } else if (ours) {
      sums.apart = sums.aa = energy_of(*ours, cache_);
    } else if (theirs) {
      sums.apart = sums.bb = energy_of(*theirs, cache_);
    }
    if (are_within(sums, kSameUpdate)) return;
    differing_.push_back(expert);
    total_ += sums;
  }

  [[nodiscard]] bool are_alike(const ExpertUpdate& ours,
                               const std::optional<ExpertUpdate>& theirs) const {
    return theirs && ours.rows->length == theirs->rows->length &&
           ours.columns->length == theirs->columns->length &&
           are_within(measure_products(ours, *theirs, cache_), precision_);
  }

  // Looks for the first of the first's differing updates elsewhere in the second.
  [[nodiscard]] std::optional<Finding> find_misplacement() const {
    const int64_t expert = differing_.front();
    const std::optional<ExpertUpdate> ours = product_in(a_, index_, expert);
    if (!ours || energy_of(*ours, cache_) == 0) return std::nullopt;
    if (are_alike(ours->transposed(), product_in(b_, index_, expert))) {
      return finding(cause::kTransposed, "one update is the other's transpose");
    }
    const std::string_view name = parameter_.local_name();
    for (const auto& [own, other] : {std::pair{".gate", ".up"}, {".up", ".gate"}}) {
      if (!name.ends_with(own) || model_.is_carried()) continue;
      const auto sibling =
          model_.beside(index_, fmt::format("{}{}", name.substr(0, name.rfind('.')), other));
      if (sibling && are_alike(*ours, product_in(b_, *sibling, expert))) {
        return finding(cause::kGateUpSwapped, "gate and up have each other's update");
      }
    }
    for (const int64_t other : differing_) {
      if (other == expert || !are_alike(*ours, product_in(b_, index_, other))) continue;
      return finding(cause::kExpertsPermuted,
                     fmt::format("the first's update of expert {} is the second's of expert {}",
                                 expert, other));
    }
    return std::nullopt;
  }

  std::optional<Finding> compare_magnitudes() {
    std::string_view detail;
    for (int64_t expert = 0; expert < parameter_.size[kExpert]; ++expert) {
      const Update* ours = update_in(a_, expert);
      const Update* theirs = update_in(b_, expert);
      const Magnitudes* first = ours != nullptr && ours->magnitudes ? &*ours->magnitudes : nullptr;
      const Magnitudes* second =
          theirs != nullptr && theirs->magnitudes ? &*theirs->magnitudes : nullptr;
      if (first == nullptr && second == nullptr) continue;
      if (first == nullptr || second == nullptr) {
        detail = "only one adapter has DoRA's magnitudes";
      } else if (first->of_columns != second->of_columns ||
                 !have_same_share(first->lengths, factors_expert(*ours, expert), second->lengths,
                                  factors_expert(*theirs, expert))) {
        detail = "DoRA's magnitudes differ";
      } else {
        continue;
      }
      differing_.push_back(expert);
    }
    if (differing_.empty()) return std::nullopt;
    return finding(cause::kChanged, std::string(detail));
  }

  [[nodiscard]] Finding finding(std::string_view cause, std::string detail) const {
    if (parameter_.size[kExpert] > 1) {
      detail.insert(0, fmt::format("expert{} {}: ", differing_.size() > 1 ? "s" : "",
                                   list_ranges(differing_)));
    }
    return {parameter_.name, std::string(cause), std::move(detail)};
  }

  const AdapterSide& a_;
  const AdapterSide& b_;
  const Model& model_;
  size_t index_;
  const Parameter& parameter_;
  FactorCache& cache_;
  std::vector<int64_t> differing_;
  ProductSums total_;  // Over those experts.
  double precision_ = kSameUpdate;
};

}  // namespace

std::optional<Finding> compare_updates(const AdapterSide& a, const AdapterSide& b,
                                       const Model& model, size_t parameter, FactorCache& cache) {
  return UpdateComparison(a, b, model, parameter, cache).compare();
}

}  // namespace reloom

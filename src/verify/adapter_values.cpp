#include <algorithm>
#include <cmath>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "adapters/adapter_tensors.h"
#include "adapters/factor_stack.h"
#include "adapters/saved_values.h"
#include "verify/adapters.h"
#include "verify/causes.h"

namespace reloom {
namespace {

// A parameter's values before any factors are added, as one adapter leaves them.
class ValuesOfSide {
 public:
  explicit ValuesOfSide(const AdapterSide& side)
      : side_(side), saved_(saved_values(side.adapter())) {}

  [[nodiscard]] const Replacement* replacement(const Parameter& parameter, int64_t expert) const {
    return side_.changes().replacement(side_.index_of(parameter), expert);
  }
  [[nodiscard]] const TrainedRows* tokens(const Parameter& parameter) const {
    return side_.changes().trained_rows(side_.index_of(parameter));
  }

  // Empty if they are the base's, and that is not at hand.
  std::optional<std::vector<double>> read(const Parameter& parameter, int64_t expert, Range rows,
                                          DType dtype) {
    const int64_t width = parameter.size[kColumn];
    const Range flat{(expert * parameter.size[kRow] + rows.begin) * width, rows.size * width};
    const TrainedRows* trained = tokens(parameter);
    std::vector<double> values(static_cast<size_t>(flat.size));
    if (replacement(parameter, expert) != nullptr) {
      values = saved_.read(side_.adapter().model()[side_.index_of(parameter)].name, flat);
    } else if (rows.size > 1 || trained == nullptr ||
               std::ranges::count(trained->tokens, rows.begin) == 0) {
      const std::optional<std::string> name = name_in_base(parameter);
      if (!name) return std::nullopt;
      values = base_->read(*name, flat, dtype);
    }
    if (trained != nullptr) add_tokens(*trained, rows, values);
    return values;
  }

  void settle() {
    saved_.settle();
    if (base_) base_->settle();
  }

 private:
  std::optional<std::string> name_in_base(Parameter parameter) {
    if (!base_) {
      const std::optional<Checkpoint> weights = side_.adapter().base_weights();
      if (!weights) return std::nullopt;
      base_ = std::make_unique<ValueReader>(weights->source);
    }
    if (parameter.name == "head" && side_.adapter().base_is_tied) parameter.name = "embedding";
    return base_->has(parameter) ? std::optional(parameter.name) : std::nullopt;
  }

  void add_tokens(const TrainedRows& trained, Range rows, std::vector<double>& values) {
    std::vector<float> row(static_cast<size_t>(trained.values.rank));
    for (int64_t place = 0; const int64_t token : trained.tokens) {
      const Range index{place++, 1};
      if (token < rows.begin || token >= rows.end()) continue;
      copy_factor(trained.values, {}, index, {row.data(), 0, 0, 1}, cache_);
      std::ranges::copy(row, values.begin() + (token - rows.begin) * std::ssize(row));
    }
  }

  const AdapterSide& side_;
  ValueReader saved_;
  std::unique_ptr<ValueReader> base_;
  FactorCache cache_;
};

struct ValueDifference {
  int64_t count = 0;
  double largest = 0;
  bool within_bf16 = true;
  int64_t expert = 0;  // Of the first.
  int64_t row = 0;

  void add(const std::vector<double>& a, const std::vector<double>& b, int64_t in_expert,
           Range rows) {
    for (size_t i = 0; i < a.size(); ++i) {
      if (a[i] == b[i]) continue;
      if (count++ == 0) {
        expert = in_expert;
        row = rows.begin + static_cast<int64_t>(i) * rows.size / std::ssize(a);
      }
      largest = std::max(largest, std::abs(a[i] - b[i]));
      within_bf16 = within_bf16 && std::abs(a[i] - b[i]) <= 0x1p-8 * std::abs(a[i]) + 0x1p-24;
    }
  }
};

std::vector<Range> rows_to_compare(const Parameter& parameter, bool is_replaced,
                                   const ValuesOfSide& a, const ValuesOfSide& b) {
  std::vector<Range> ranges;
  const int64_t band = std::max<int64_t>(kMiB / std::max<int64_t>(parameter.size[kColumn], 1), 1);
  for (int64_t row = 0; is_replaced && row < parameter.size[kRow]; row += band) {
    ranges.push_back({row, std::min(band, parameter.size[kRow] - row)});
  }
  if (is_replaced) return ranges;
  std::set<int64_t> tokens;
  for (const TrainedRows* trained : {a.tokens(parameter), b.tokens(parameter)}) {
    if (trained != nullptr) tokens.insert(trained->tokens.begin(), trained->tokens.end());
  }
  ranges.reserve(tokens.size());
  for (const int64_t token : tokens) ranges.push_back({token, 1});
  return ranges;
}

std::optional<Finding> compare_values(const Parameter& parameter, ValuesOfSide& a, ValuesOfSide& b,
                                      const Runner& runner) {
  ValueDifference difference;
  bool dtypes_differ = false;
  bool both_save_it = false;
  for (int64_t expert = 0; expert < parameter.size[kExpert]; ++expert) {
    const Replacement* first = a.replacement(parameter, expert);
    const Replacement* second = b.replacement(parameter, expert);
    const Replacement* any = first != nullptr ? first : second;
    // A trainer may have held the base in fewer bits than it is saved with.
    const DType dtype =
        any != nullptr && is_weight_dtype(any->values.dtype) ? any->values.dtype : DType::kF32;
    dtypes_differ |=
        first != nullptr && second != nullptr && first->values.dtype != second->values.dtype;
    both_save_it |= first != nullptr && second != nullptr;
    bool is_replaced = any != nullptr;
    if (is_replaced && (first == nullptr || second == nullptr) && is_copy_of_base(*any)) {
      is_replaced = (first == nullptr ? a : b).read(parameter, expert, {0, 1}, dtype).has_value();
    }
    for (const Range rows : rows_to_compare(parameter, is_replaced, a, b)) {
      runner.poll();
      const auto ours = a.read(parameter, expert, rows, dtype);
      const auto theirs = b.read(parameter, expert, rows, dtype);
      if (!ours || !theirs) {
        return Finding{parameter.name,
                       std::string(parameter.is_mtp() ? cause::kSetAside : cause::kMissing),
                       fmt::format("only the {} adapter has values for it, and --config has no "
                                   "weights to compare them with",
                                   ours ? "first" : "second")};
      }
      difference.add(*ours, *theirs, expert, rows);
    }
  }
  if (difference.count == 0) return std::nullopt;
  if (parameter.is_mtp() && !both_save_it) {
    return Finding{parameter.name, std::string(cause::kSetAside), "only one adapter changes it"};
  }
  const std::string expert =
      parameter.size[kExpert] > 1 ? fmt::format(" of expert {}", difference.expert) : "";
  const bool rounded = dtypes_differ && difference.within_bf16;
  return Finding{parameter.name, std::string(rounded ? cause::kRounded : cause::kChanged),
                 fmt::format("{} of the values that are saved whole differ, by up to {:.3g}, first "
                             "in row {}{}",
                             difference.count, difference.largest, difference.row, expert)};
}

std::optional<Finding> compare_value_heads(const Container& a, const Container& b) {
  if (a.empty() != b.empty()) {
    return Finding{
        "score", std::string(cause::kMissing),
        fmt::format("only the {} adapter has a value head", b.empty() ? "first" : "second")};
  }
  const auto flat = [](AdapterTensors::Entry entry) {
    const int64_t length = volume(entry.second.shape);
    entry.second.shape = {length};
    return view_factor(entry, Packing::kVector, 1, length, 1);
  };
  const auto are_equal = [&](const auto& ours, const auto& theirs) {
    return ours.first == theirs.first && have_same_share(flat(ours), 0, flat(theirs), 0);
  };
  if (std::ranges::equal(a, b, are_equal)) return std::nullopt;
  return Finding{"score", std::string(cause::kChanged), "the value heads differ"};
}

}  // namespace

std::vector<Finding> compare_saved_values(const AdapterSide& a, const AdapterSide& b,
                                          const Model& model, Runner& runner) {
  ValuesOfSide first(a);
  ValuesOfSide second(b);
  std::vector<Finding> findings;
  for (const Parameter& parameter : model.parameters()) {
    if (auto finding = compare_values(parameter, first, second, runner)) {
      findings.push_back(std::move(*finding));
    }
  }
  if (auto finding = compare_value_heads(a.adapter().value_head, b.adapter().value_head)) {
    findings.push_back(std::move(*finding));
  }
  first.settle();
  second.settle();
  return findings;
}

}  // namespace reloom

#include "adapters/factor_stack.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "base/checked.h"
#include "base/error.h"

namespace reloom {
namespace {

Factor with_experts(Factor factor, Range experts) {
  factor.offset += experts.begin * factor.expert_step * size_of(factor.dtype);
  factor.experts = experts.size;
  return factor;
}

Factor with_ranks(Factor factor, Range ranks) {
  factor.offset += ranks.begin * factor.rank_step * size_of(factor.dtype);
  factor.rank = ranks.size;
  return factor;
}

void spread_block(const FactorBlock& block, int64_t rank, int64_t expert, Range indices,
                  const Spread& out, double ratio) {
  const float* from = block.at(expert, indices.begin);
  for (int64_t k = 0; k < rank; ++k, from += block.stride()) {
    float* to = out.to + k * out.rank_step;
    for (int64_t i = 0; i < indices.size; ++i) {
      to[i * out.index_step] = static_cast<float>(from[i] * ratio);
    }
  }
}

// The indices of a part that land in `wanted`.
Range landing_in(const FactorStack::Part& part, Range wanted) {
  const auto first_from = [&](int64_t position) {
    return ceil_div(std::max<int64_t>(position - part.position, 0), part.step);
  };
  const int64_t first = first_from(wanted.begin);
  return intersect(part.indices, {part.indices.begin + first, first_from(wanted.end()) - first});
}

}  // namespace

void copy_factor(const Factor& factor, Range experts, Range indices, const Spread& out,
                 FactorCache& cache, double ratio) {
  // Where the experts lie side by side, one is read with its neighbours, which are wanted next.
  if (experts.size == 1 && factor.experts > 1 && factor.expert_step == 1) {
    for (int64_t index = indices.begin; index < indices.end();) {
      const std::shared_ptr<const FactorBlock> block = cache.block(factor, experts.begin, index);
      const Range some = intersect(block->indices(), {index, indices.end() - index});
      Spread part = out;
      part.to += (index - indices.begin) * out.index_step;
      spread_block(*block, factor.rank, experts.begin, some, part, ratio);
      index = some.end();
    }
    return;
  }
  const FactorBlock block(factor, experts, indices);
  Spread part = out;
  for (int64_t expert = experts.begin; expert < experts.end(); ++expert) {
    part.to = out.to + (expert - experts.begin) * out.expert_step;
    spread_block(block, factor.rank, expert, indices, part, ratio);
  }
}

bool is_zero(const Factor& factor, Range experts) {
  const int64_t band = std::max<int64_t>(kMiB / (experts.size * factor.rank), 1);
  for (int64_t index = 0; index < factor.length; index += band) {
    const Range indices{index, std::min(band, factor.length - index)};
    const FactorBlock block(factor, experts, indices);
    for (int64_t line = 0; line < experts.size * factor.rank; ++line) {
      const float* values = block.at(experts.begin, index) + line * block.stride();
      if (std::any_of(values, values + indices.size, [](float x) { return x != 0; })) return false;
    }
  }
  return true;
}

bool have_same_share(const Factor& a, int64_t expert_of_a, const Factor& b, int64_t expert_of_b) {
  const Factor first = with_experts(a, {expert_of_a, 1});
  const Factor second = with_experts(b, {expert_of_b, 1});
  if (first == second) return true;
  if (a.rank != b.rank || a.length != b.length) return false;
  // Most differ at once, and that takes one small read.
  const auto start_of = [](const Factor& factor) {
    return with_ranks(factor, {0, 1}).slice(0, 1, 1);
  };
  return have_same_values(start_of(first), start_of(second)) && have_same_values(first, second);
}

std::optional<DType> FactorStack::exact_dtype() const {
  std::optional<DType> common;
  for (const Part& part : parts) {
    const double ratio = static_cast<double>(part.scale) / scale;
    int exponent = 0;
    // bf16 has the range of f32, so a power of two changes only its exponents.
    const bool keeps_bits = ratio == 1 || (part.factor->dtype == DType::kBF16 &&
                                           std::abs(std::frexp(ratio, &exponent)) == 0.5);
    const DType own = keeps_bits ? part.factor->dtype : DType::kF32;
    common = common.value_or(own) == own ? own : DType::kF32;
  }
  return common;
}

bool FactorStack::folds_scales() const {
  return std::ranges::any_of(parts, [&](const Part& part) { return part.scale != scale; });
}

void FactorStack::read(Range some_experts, Range indices, Range ranks, const Spread& out,
                       FactorCache& cache) const {
  for (const Part& part : parts) {
    const Range its_experts = intersect(part.experts, some_experts);
    const Range its_ranks = intersect({part.first_rank, part.factor->rank}, ranks);
    const Range its_indices = landing_in(part, indices);
    if (its_experts.size <= 0 || its_ranks.size <= 0 || its_indices.size <= 0) continue;
    const int64_t position = part.position + (its_indices.begin - part.indices.begin) * part.step;
    Spread place = out;
    place.to += (its_experts.begin - some_experts.begin) * out.expert_step +
                (position - indices.begin) * out.index_step +
                (its_ranks.begin - ranks.begin) * out.rank_step;
    place.index_step *= part.step;
    copy_factor(with_ranks(*part.factor, {its_ranks.begin - part.first_rank, its_ranks.size}),
                {part.first_expert + its_experts.begin - part.experts.begin, its_experts.size},
                its_indices, place, cache, static_cast<double>(part.scale) / scale);
  }
}

}  // namespace reloom

#include "verify/folding.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>
#include <set>

#include "models/tensor_names.h"
#include "verify/channel_flow.h"
#include "verify/rounding_fit.h"

namespace reloom {
namespace {

// Both the norm and the matrix are rounded to bf16 once they are scaled.
constexpr float kNormDoubt = 1.0F / 128;

// What the outputs of a norm or a matrix were multiplied by.
struct Fold {
  size_t pair = 0;
  std::vector<float> factors;
  float doubt = kNormDoubt;
  bool of_rows = false;
  std::set<size_t> undone_by{};  // Pairs.
};

struct Comparison {
  std::array<CheckedReader*, 2> readers;
  std::span<const ParameterPair> pairs;
  std::span<const Difference> differences;
  std::span<Quantizing> found;

  [[nodiscard]] const Model& model() const { return readers[0]->source().model(); }
  [[nodiscard]] size_t index(size_t pair) const { return pairs[pair].first; }
  [[nodiscard]] const Parameter& parameter(size_t pair) const { return model()[index(pair)]; }
  [[nodiscard]] bool is_open(size_t pair) const {
    return differences[pair].count != 0 && !differences[pair].rounded_to && !found[pair].explains;
  }
};

// One try at one layer, with one side taken for the quantized one.
class Unfolder {
 public:
  Unfolder(const Comparison& all, std::span<const size_t> layer, size_t side,
           const std::array<Worker*, 2>& workers)
      : all_(all), layer_(layer), side_(side), workers_(workers) {}

  bool run() && {
    std::map<bool, std::vector<size_t>> matrices;  // By whether they are experts'.
    std::vector<size_t> vectors;
    for (const size_t pair : layer_) {
      if (!all_.is_open(pair)) continue;
      const Parameter& parameter = all_.parameter(pair);
      if (!all_.differences[pair].is_ordinary()) return false;
      if (parameter.per_expert && !parameter.is_matrix()) return false;
      (parameter.is_matrix() ? matrices[parameter.per_expert] : vectors).push_back(pair);
    }
    if (!is_any_quantized(matrices[false]) && !is_any_quantized(matrices[true])) return false;
    for (const size_t pair : vectors) add_fold_of(pair);
    if (!settle(matrices[false], 0)) return false;
    const size_t shared = folds_.size();
    const auto& stacks = matrices[true];
    for (int64_t expert = 0; !stacks.empty() && expert < experts_of(stacks[0]); ++expert) {
      if (!settle(stacks, expert)) return false;
      // Experts' biases are never explained, so this finds those that were passed over.
      const auto has_bias = [&](const Fold& fold) {
        return added_to(all_.model(), all_.index(fold.pair)).has_value();
      };
      if (std::any_of(folds_.begin() + static_cast<int64_t>(shared), folds_.end(), has_bias)) {
        return false;
      }
      folds_.resize(shared);
    }
    if (!std::ranges::all_of(vectors, [&](size_t pair) { return is_in_a_fold(pair); }) ||
        !std::ranges::all_of(folds_, [&](const Fold& fold) { return is_wholly_undone(fold); })) {
      return false;
    }
    for (const size_t pair : vectors)
      explained_[pair] = {true, 16, "by channel scales that cancel"};
    for (const auto& [pair, how] : explained_) all_.found[pair] = how;
    return true;
  }

 private:
  [[nodiscard]] int64_t experts_of(size_t pair) const { return all_.parameter(pair).size[kExpert]; }

  [[nodiscard]] MatrixAt matrix(size_t side, size_t pair, int64_t expert) const {
    return {&all_.readers[side]->source(),
            side == 0 ? all_.pairs[pair].first : all_.pairs[pair].second, expert, workers_[side]};
  }

  [[nodiscard]] std::vector<Quantized> ways_of(size_t pair, int64_t expert) const {
    const Moments& moments = all_.differences[pair].experts[static_cast<size_t>(expert)].moments;
    std::vector<Quantized> ways =
        ways_quantized(matrix(side_, pair, expert), typical_magnitude(moments));
    std::erase_if(ways, [](const Quantized& way) { return way.along != kColumn; });
    return ways;
  }

  [[nodiscard]] bool is_any_quantized(std::span<const size_t> matrices) const {
    return std::ranges::any_of(matrices, [&](size_t pair) { return !ways_of(pair, 0).empty(); });
  }

  // As it multiplies or is added: the quantized side's, and the other's.
  [[nodiscard]] std::array<std::span<float>, 2> vector_of(size_t pair) const {
    const Parameter& parameter = all_.parameter(pair);
    const Region whole = parameter.whole();
    const std::array both = {matrix(side_, pair, 0).read(whole[kRow], whole[kColumn]),
                             matrix(1 - side_, pair, 0).read(whole[kRow], whole[kColumn])};
    for (const std::span<float> values : both) {
      for (float& value : values) value += parameter.centred ? 1 : 0;
    }
    return both;
  }

  void add_fold_of(size_t pair) {
    if (all_.parameter(pair).bias) return;
    const auto [scaled, original] = vector_of(pair);
    Fold fold{pair, {}};
    for (size_t at = 0; at < scaled.size(); ++at) {
      const float factor = scaled[at] / original[at];
      if (!std::isfinite(factor) || factor <= 0) return;
      fold.factors.push_back(factor);
    }
    folds_.push_back(std::move(fold));
  }

  // A matrix may have to wait for the one whose outputs it takes.
  bool settle(std::vector<size_t> matrices, int64_t expert) {
    const size_t before = folds_.size();
    const auto is_settled = [&](size_t pair) {
      return expert < experts_of(pair) && fit(pair, expert);
    };
    while (std::erase_if(matrices, is_settled) != 0) {
    }
    return matrices.empty() &&
           std::none_of(folds_.begin() + static_cast<int64_t>(before), folds_.end(),
                        [](const Fold& fold) { return fold.undone_by.empty(); });
  }

  // The folds that a matrix may undo. Null stands for none.
  std::vector<Fold*> inputs_of(size_t pair, int64_t expert) {
    const Model& model = all_.model();
    std::vector<Fold*> inputs = {nullptr};
    for (Fold& fold : folds_) {
      const size_t giver = all_.index(fold.pair);
      if (fold.of_rows) {
        if (taker_of_rows(model, giver) == all_.index(pair) &&
            std::ssize(fold.factors) == all_.parameter(pair).size[kColumn]) {
          inputs.push_back(&fold);
        }
      } else if (fold.undone_by.contains(pair)) {
        return {&fold};  // What one expert undoes of a norm, all must.
      } else if (expert == 0 && may_take_norm(model, all_.index(pair), giver)) {
        inputs.push_back(&fold);
      }
    }
    return inputs;
  }

  bool fit(size_t pair, int64_t expert) {
    std::vector<Quantized> ways = ways_of(pair, expert);
    if (ways.empty()) ways.push_back(unquantized(matrix(side_, pair, expert)));
    const auto& experts = all_.differences[pair].experts;
    const bool is_scaled = is_mostly_a_factor(experts[static_cast<size_t>(expert)].moments);
    const std::vector<Fold*> inputs = inputs_of(pair, expert);
    for (const bool free_rows : {false, true}) {
      if (free_rows && !taker_of_rows(all_.model(), all_.index(pair))) break;
      for (Fold* input : inputs) {
        if (is_scaled && input == nullptr && !free_rows) continue;
        if (fit_with(pair, expert, ways.front(), input, free_rows)) return true;
      }
    }
    return false;
  }

  bool fit_with(size_t pair, int64_t expert, const Quantized& way, Fold* input, bool free_rows) {
    const Prescaling prescaling = input == nullptr
                                      ? Prescaling{.free_rows = free_rows}
                                      : Prescaling{input->factors, input->doubt, free_rows};
    RoundingFit found =
        fit_rounding(matrix(side_, pair, expert), way, matrix(1 - side_, pair, expert), prescaling);
    if (!found) return false;
    if (input != nullptr) input->undone_by.insert(pair);
    if (free_rows) folds_.push_back({pair, std::move(found.row_factors), found.row_doubt, true});
    explained_[pair] = way.ladder == nullptr
                           ? Quantizing{true, 16, "by channel scales that cancel"}
                           : Quantizing{true, way.ladder->bits,
                                        fmt::format("to {}, under channel scales that cancel",
                                                    way.ladder->precision)};
    return true;
  }

  [[nodiscard]] bool is_bias_of(const Fold& fold, size_t pair) const {
    return added_to(all_.model(), all_.index(fold.pair)) == all_.index(pair);
  }

  // A norm has a fold of its own, and a bias shares its weight's.
  [[nodiscard]] bool is_in_a_fold(size_t pair) const {
    return std::ranges::any_of(folds_, [&](const Fold& fold) {
      return !fold.undone_by.empty() && (fold.pair == pair || is_bias_of(fold, pair));
    });
  }

  [[nodiscard]] bool follows(const Fold& fold, size_t pair) const {
    const auto [scaled, original] = vector_of(pair);
    if (fold.factors.size() != scaled.size()) return false;
    for (size_t at = 0; at < scaled.size(); ++at) {
      const float expected = fold.factors[at] * original[at];
      if (std::abs(scaled[at] - expected) > 2 * fold.doubt * std::abs(expected)) return false;
    }
    return true;
  }

  // A fold that passed over a bias, a router or one of q, k and v changes what the model computes.
  [[nodiscard]] bool is_wholly_undone(const Fold& fold) const {
    if (fold.undone_by.empty()) return true;
    const size_t taker = all_.index(*fold.undone_by.begin());
    return std::ranges::all_of(layer_, [&](size_t pair) {
      if (is_bias_of(fold, pair)) return follows(fold, pair);
      return fold.of_rows ||
             shares_inputs(all_.model(), taker, all_.index(pair)) == fold.undone_by.contains(pair);
    });
  }

  const Comparison& all_;
  std::span<const size_t> layer_;
  size_t side_;
  std::array<Worker*, 2> workers_;
  std::deque<Fold> folds_;
  std::map<size_t, Quantizing> explained_;
};

}  // namespace

void find_folding(const std::array<CheckedReader*, 2>& readers,
                  std::span<const ParameterPair> pairs, std::span<const Difference> differences,
                  std::span<Quantizing> found, Runner& runner) {
  const Comparison all{readers, pairs, differences, found};
  std::map<std::string_view, std::vector<size_t>> by_layer;
  for (size_t pair = 0; pair < pairs.size(); ++pair) {
    const std::string_view layer = layer_of(all.parameter(pair).name);
    if (!layer.empty()) by_layer[layer].push_back(pair);
  }
  std::vector<std::span<const size_t>> layers;
  layers.reserve(by_layer.size());
  for (const auto& [name, layer] : by_layer) layers.emplace_back(layer);
  const int count = runner.workers_for(kFitMemory);
  std::vector<Worker> firsts = make_workers(count, *readers[0]);
  std::vector<Worker> seconds = make_workers(count, *readers[1]);
  runner.for_each(layers.size(), count, [&](size_t index, size_t worker) {
    for (size_t side = 0; side < 2; ++side) {
      if (Unfolder(all, layers[index], side, {&firsts[worker], &seconds[worker]}).run()) return;
    }
  });
}

}  // namespace reloom

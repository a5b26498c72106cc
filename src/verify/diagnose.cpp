#include "verify/diagnose.h"

#include <map>
#include <set>

#include "layouts/resolver.h"
#include "models/comparing.h"
#include "verify/bounds.h"
#include "verify/causes.h"
#include "verify/copies.h"
#include "verify/likeness.h"
#include "verify/pairing.h"
#include "verify/quantized.h"
#include "verify/scales.h"

namespace reloom {
namespace {

double lowest_correlation(std::span<const Match> matches) {
  return std::ranges::min(matches, {}, &Match::correlation).correlation;
}

// Biases, sinks and centred norms may start at zero, and be trained from there.
// A carried model does not say which are those.
bool needs_values(const Model& model, const Parameter& parameter) {
  if (parameter.needs_no_values()) return false;
  return model.is_carried() || parameter.is_matrix() ||
         (parameter.use == Use::kNorm && !parameter.bias);
}

// Each one's parameter and cause.
std::set<std::pair<std::string, std::string>> signs_of(std::span<const Finding> findings) {
  std::set<std::pair<std::string, std::string>> signs;
  for (const Finding& finding : findings) signs.emplace(finding.parameter, finding.cause);
  return signs;
}

class Diagnoser {
 public:
  Diagnoser(CheckedReader& first, CheckedReader& second, Runner& runner)
      : first_(first),
        second_(second),
        runner_(runner),
        model_(first.source().model()),
        differences_(model_.parameters().size()),
        quantizing_(model_.parameters().size()),
        miscoded_(model_.parameters().size()),
        overwritten_(model_.parameters().size()) {
    diagnosis_.matches.resize(model_.parameters().size());
  }

  Diagnosis run(Search search) && {
    for (const auto& [setting, left, right] :
         compare_settings(model_.settings(), second_.source().model().settings())) {
      add(setting, cause::kConfig, fmt::format("{} in the first, {} in the second", left, right));
    }
    const Pairing pairing = pair_parameters(first_, second_, runner_);
    add_all(pairing.findings);
    diagnosis_.alike = pairing.alike;
    const std::vector<ParameterPair>& pairs = pairing.pairs;
    std::vector<Difference> differences = compare_values(first_, second_, pairs, runner_);
    excuse_bounds(first_, second_, pairs, differences, runner_);
    for (size_t pair = 0; pair < pairs.size(); ++pair) {
      differences_[pairs[pair].first] = &differences[pair];
    }
    look_into_encodings(pairs, differences);
    match(plan_jobs(search));
    look_for_copies(pairs);
    const auto unlike = find_unlike(
        first_, second_, pairs, differences,
        [&](const ParameterPair& pair, int64_t expert) { return is_explained(pair, expert); },
        runner_);
    for (size_t pair = 0; pair < pairs.size(); ++pair) {
      runner_.poll();
      explain(pairs[pair], differences[pair], unlike[pair]);
    }
    add_scales();
    return std::move(diagnosis_);
  }

 private:
  void add(std::string parameter, std::string_view cause, std::string detail) {
    diagnosis_.findings.push_back({std::move(parameter), std::string(cause), std::move(detail)});
  }

  void add_all(std::span<const Finding> findings) {
    diagnosis_.findings.insert(diagnosis_.findings.end(), findings.begin(), findings.end());
  }

  void look_into_encodings(std::span<const ParameterPair> pairs,
                           std::span<const Difference> differences) {
    std::vector<Quantizing> found = find_quantizing(first_, second_, pairs, differences, runner_);
    std::vector<size_t> suspects;
    for (size_t pair = 0; pair < pairs.size(); ++pair) {
      const size_t index = pairs[pair].first;
      quantizing_[index] = std::move(found[pair]);
      if (model_[index].is_matrix() && is_unexplained(index)) suspects.push_back(pair);
    }
    diagnosis_.miscodings = find_miscodings(first_, second_, pairs, suspects, runner_);
    for (const Miscoding& miscoding : diagnosis_.miscodings) {
      miscoded_[pairs[miscoding.pair].first].push_back(miscoding.finding);
    }
  }

  [[nodiscard]] bool is_named(size_t parameter) const {
    return quantizing_[parameter].explains || !miscoded_[parameter].empty();
  }

  [[nodiscard]] bool is_unexplained(size_t parameter) const {
    const Difference& difference = *differences_[parameter];
    return difference.count != 0 && !difference.rounded_to && !is_named(parameter);
  }

  // What each side's scales show alone. A faithful copy is not blamed for unshared ones.
  void add_scales() {
    std::vector<Finding>& findings = diagnosis_.findings;
    const std::array found = {check_scales(first_, runner_), check_scales(second_, runner_)};
    const std::array signs = {signs_of(found[0]), signs_of(found[1])};
    auto named = signs_of(findings);
    for (size_t side = 0; side < 2; ++side) {
      drop_explained(found[side], findings);
      for (const Finding& finding : found[side]) {
        const bool shared = signs[1 - side].contains({finding.parameter, finding.cause});
        if (!named.emplace(finding.parameter, finding.cause).second ||
            (shared && finding.cause == cause::kScalesUnshared)) {
          continue;
        }
        add(finding.parameter, finding.cause,
            fmt::format("in {}, {}", shared ? "both" : fmt::format("the {}", kSides[side]),
                        finding.detail));
      }
    }
  }

  // A vector with a value for each of its rows: a router's correction, or a bias.
  [[nodiscard]] std::optional<size_t> follower_of(size_t weight) const {
    if (model_.is_carried()) return std::nullopt;
    const bool router = model_[weight].use == Use::kRouter;
    const auto correction = router ? model_.beside(weight, "router.correction") : std::nullopt;
    const std::optional<size_t> follower = correction ? correction : model_.bias_of(weight);
    return follower && differences_[*follower] != nullptr ? follower : std::nullopt;
  }

  [[nodiscard]] std::vector<MatchJob> plan_jobs(Search search) const {
    const auto held = [&](size_t index) { return differences_[index] != nullptr; };
    const auto unexplained = [&](size_t index) { return is_unexplained(index); };
    const auto far = [&](size_t index) {
      // A few rows of a router can trade places and leave it close.
      return unexplained(index) &&
             (search == Search::kThorough || model_[index].use == Use::kRouter ||
              differences_[index]->lowest_correlation < kArrangedAlike);
    };
    std::vector<MatchJob> jobs;
    for (size_t index = 0; index < model_.parameters().size(); ++index) {
      if (model_[index].bias || !held(index)) continue;
      MatchJob job{fused_with(model_, index), {}};
      if (!std::ranges::all_of(job.weights, held)) job.weights = {index};
      if (job.weights.front() != index) continue;
      for (const size_t weight : job.weights) {
        if (const auto follower = follower_of(weight)) job.biases.push_back(*follower);
      }
      if (job.biases.size() != job.weights.size()) job.biases.clear();
      job.try_misreadings = std::ranges::any_of(job.weights, far);
      if (std::ranges::any_of(job.weights, unexplained) ||
          std::ranges::any_of(job.biases, unexplained)) {
        jobs.push_back(std::move(job));
      }
    }
    return jobs;
  }

  void match(const std::vector<MatchJob>& jobs) {
    const int count = runner_.workers_for(matching_memory(model_));
    std::vector<Worker> firsts = make_workers(count, first_);
    std::vector<Worker> seconds = make_workers(count, second_);
    runner_.for_each(jobs.size(), count, [&](size_t index, size_t worker) {
      for (ParameterMatch& found : match_parameters(jobs[index], first_.source(), second_.source(),
                                                    firsts[worker], seconds[worker])) {
        // It was only searched for its partner's sake.
        if (is_named(found.parameter)) continue;
        diagnosis_.matches[found.parameter] = std::move(found);
      }
    });
  }

  void look_for_copies(std::span<const ParameterPair> pairs) {
    std::array<std::vector<size_t>, 2> parameters;
    for (const ParameterPair& pair : pairs) {
      parameters[0].push_back(pair.first);
      if (differences_[pair.first]->count != 0) parameters[1].push_back(pair.second);
    }
    copies_ = {find_copies(first_, parameters[0], runner_),
               find_copies(second_, parameters[1], runner_)};
    for (const ParameterPair& pair : pairs) {
      const Difference& difference = *differences_[pair.first];
      const Copies& first = copies_[0][pair.first];
      Copies& second = copies_[1][pair.second];
      if (difference.count == 0) second = first;
      overwritten_[pair.first] = {overwrote_experts(first, second, difference),
                                  overwrote_experts(second, first, difference)};
    }
  }

  [[nodiscard]] const Copies& copies_of(const ParameterPair& pair, size_t side) const {
    return copies_[side][side == 0 ? pair.first : pair.second];
  }

  [[nodiscard]] bool is_overwritten(size_t parameter) const {
    return overwritten_[parameter][0] || overwritten_[parameter][1];
  }

  [[nodiscard]] bool is_explained(const ParameterPair& pair, int64_t expert) const {
    if (is_overwritten(pair.first) || is_named(pair.first)) return true;
    const std::optional<ParameterMatch>& found = diagnosis_.matches[pair.first];
    if (!found) return false;
    const Match& match = found->experts[static_cast<size_t>(expert)];
    return match.misreading != 0 || match.expert != expert || match.scale || match.shift != 0 ||
           (match.zeroed && needs_values(model_, model_[pair.first]));
  }

  void explain(const ParameterPair& pair, const Difference& difference,
               std::span<const Finding> unlike) {
    const Parameter& parameter = model_[pair.first];
    const std::string name = parameter.name;
    // Copies on one side that are like their counterparts are just where its training began.
    for (size_t side = 0; side < 2 && !model_.is_carried(); ++side) {
      const Copies& copies = copies_of(pair, side);
      const bool shared = copies == copies_of(pair, 1 - side);
      if (!copies.any() || overwritten_[pair.first][side] || (shared ? side == 1 : unlike.empty()))
        continue;
      add(name, cause::kExpertsAlike,
          fmt::format("in {}, {}", shared ? "both" : fmt::format("the {}", kSides[side]),
                      copies.describe()));
    }
    const size_t before = diagnosis_.findings.size();
    if (!miscoded_[pair.first].empty()) return add_all(miscoded_[pair.first]);
    explain_each_side(pair, difference);
    if (difference.count == 0) return;
    const std::optional<ParameterMatch>& found = diagnosis_.matches[pair.first];
    const Quantizing& quantizing = quantizing_[pair.first];
    if (found) {
      explain_arrangement(parameter, *found);
      explain_scale(parameter, *found);
      if (const float shift = found->experts.front().shift; shift != 0) {
        add(name, cause::kNormOffByOne,
            fmt::format("the first is the second {} 1", shift > 0 ? "plus" : "minus"));
      }
      explain_zeros(parameter, *found);
    }
    add_all(unlike);
    if (diagnosis_.findings.size() > before) return;

    const std::string detail =
        fmt::format("{} of {} values differ, by up to {:.3g}", difference.count, parameter.values(),
                    difference.largest);
    if (parameter.use == Use::kIndices) {
      add(name, cause::kUnrelated, detail + "; training never changes such a table");
    } else if (difference.rounded_to) {
      add(name, cause::kRounded, fmt::format("to {}; {}", name_of(*difference.rounded_to), detail));
    } else if (quantizing.explains) {
      add(name, cause::kRounded, fmt::format("{}; {}", quantizing.detail, detail));
      diagnosis_.quantized = true;
      diagnosis_.coarse |= quantizing.bits < 8 && !parameter.per_expert;
    } else {
      add(name, cause::kChanged,
          detail + (found ? describe_fit(parameter, *found) : "") +
              (quantizing.detail.empty() ? "" : "; " + quantizing.detail));
    }
  }

  void explain_each_side(const ParameterPair& pair, const Difference& difference) {
    const std::string name = model_[pair.first].name;
    const std::array flaws = {&first_.source().flaws(pair.first),
                              &second_.source().flaws(pair.second)};
    for (size_t side = 0; side < 2; ++side) {
      const auto add_here = [&](std::string_view cause, const std::string& detail) {
        add(name, cause, fmt::format("in the {}, {}", kSides[side], detail));
      };
      if (!flaws[side]->transposed.empty()) add_here(cause::kTransposed, flaws[side]->transposed);
      if (overwritten_[pair.first][side]) {
        add_here(cause::kExpertsCopied, copies_of(pair, side).describe());
      }
    }
    const auto add_any = [&](std::string_view cause, const std::array<int64_t, 2>& counts,
                             std::string_view what) {
      if (counts[0] + counts[1] == 0) return;
      add(name, cause,
          fmt::format("{}: {} in the first, {} in the second", what, counts[0], counts[1]));
    };
    add_any(cause::kNonFinite, difference.non_finite, "NaN or infinite values");
    if (difference.non_finite[0] + difference.non_finite[1] > 0) return;
    add_any(cause::kOutOfRange, difference.huge, fmt::format("values beyond {:.0e}", kHuge));
  }

  static std::string describe_fit(const Parameter& parameter, const ParameterMatch& found) {
    if (!parameter.is_matrix()) return "";
    for (const Match& match : found.experts) {
      if (!match.doubt.empty()) return "; " + match.doubt;
    }
    return fmt::format("; correlation {:.3f}", lowest_correlation(found.experts));
  }

  void explain_arrangement(const Parameter& parameter, const ParameterMatch& found) {
    struct Sign {
      std::vector<int64_t> experts;
      std::vector<Match> matches;
      std::string how;
    };
    std::map<std::string_view, Sign> signs;
    for (int64_t expert = 0; const Match& match : found.experts) {
      const auto note = [&](std::string_view cause, const std::string& how) {
        Sign& sign = signs[cause];
        if (sign.experts.empty()) sign.how = how.empty() ? "" : how + "; ";
        sign.experts.push_back(expert);
        sign.matches.push_back(match);
      };
      const Misreading& misreading = (*found.misreadings)[match.misreading];
      for (const std::string_view cause : misreading.causes) note(cause, misreading.detail);
      if (match.expert != expert && !is_overwritten(found.parameter)) {
        note(cause::kExpertsPermuted,
             fmt::format("the second's expert {} is the first's {}", expert, match.expert));
      }
      ++expert;
    }
    for (const auto& [cause, sign] : signs) {
      add(parameter.name, cause,
          fmt::format("{}{}correlation {:.3f} once undone", which_experts(parameter, sign.experts),
                      sign.how, lowest_correlation(sign.matches)));
    }
  }

  void explain_scale(const Parameter& parameter, const ParameterMatch& found) {
    std::vector<int64_t> experts;
    double factor = 1;
    for (int64_t expert = 0; const Match& match : found.experts) {
      if (match.scale && experts.empty()) factor = *match.scale;
      if (match.scale) experts.push_back(expert);
      ++expert;
    }
    if (experts.empty()) return;
    add(parameter.name, cause::kScaled,
        fmt::format("{}the first is {:.3g} times the second", which_experts(parameter, experts),
                    factor));
  }

  void explain_zeros(const Parameter& parameter, const ParameterMatch& found) {
    std::vector<int64_t> experts;
    for (int64_t expert = 0; const Match& match : found.experts) {
      if (match.zeroed) experts.push_back(expert);
      ++expert;
    }
    if (experts.empty() || !needs_values(model_, parameter)) return;
    add(parameter.name, cause::kAllZero,
        which_experts(parameter, experts) + "on one side, in every value sampled");
  }

  CheckedReader& first_;
  CheckedReader& second_;
  Runner& runner_;
  const Model& model_;
  // These four are by parameter of the first.
  std::vector<const Difference*> differences_;
  std::vector<Quantizing> quantizing_;
  std::vector<std::vector<Finding>> miscoded_;
  std::vector<std::array<bool, 2>> overwritten_;  // Whether each side's copies are a fault.
  std::array<std::vector<Copies>, 2> copies_;     // By side, then its parameter.
  Diagnosis diagnosis_;
};

}  // namespace

Diagnosis diagnose(CheckedReader& first, CheckedReader& second, Search search, Runner& runner) {
  return Diagnoser(first, second, runner).run(search);
}

}  // namespace reloom

#include "verify/diagnose.h"

#include <map>

#include "base/text.h"
#include "layouts/mtp.h"
#include "models/config.h"
#include "verify/causes.h"
#include "verify/compare.h"
#include "verify/probe.h"
#include "verify/statistics.h"

namespace reloom {
namespace {

// No misreading leaves a matrix this close to what it was, in every tile.
constexpr double kArrangedAlike = 0.98;

// Quantizing to MXFP4 leaves about 0.99.
constexpr double kQuantizedAlike = 0.95;

double lowest_correlation(std::span<const Match> matches) {
  return std::ranges::min(matches, {}, &Match::correlation).correlation;
}

class Diagnoser {
 public:
  Diagnoser(CheckedReader& first, CheckedReader& second, Runner& runner)
      : first_(first),
        second_(second),
        runner_(runner),
        model_(first.source().model()),
        differences_(model_.parameters().size()) {
    diagnosis_.matches.resize(model_.parameters().size());
  }

  Diagnosis run(Search search) && {
    for (const auto& [setting, left, right] :
         compare_settings(model_.architecture(), second_.source().model().architecture())) {
      add(setting, cause::kConfig, fmt::format("{} in the first, {} in the second", left, right));
    }
    const std::vector<ParameterPair> pairs = pair_parameters();
    const std::vector<Difference> differences = compare_values(first_, second_, pairs, runner_);
    for (size_t pair = 0; pair < pairs.size(); ++pair) {
      differences_[pairs[pair].first] = differences[pair];
    }
    match(plan_jobs(search));
    for (const ParameterPair& pair : pairs)
      explain(pair, differences_[pair.first].value_or(Difference{}));
    return std::move(diagnosis_);
  }

 private:
  void add(std::string parameter, std::string_view cause, std::string detail) {
    diagnosis_.findings.push_back({std::move(parameter), std::string(cause), std::move(detail)});
  }

  std::vector<ParameterPair> pair_parameters() {
    const Model& other = second_.source().model();
    std::vector<ParameterPair> pairs;
    const auto unpaired = [&](const Role& role, std::string_view cause, std::string detail) {
      add(role.name(), cause, std::move(detail));
      diagnosis_.alike = false;
    };
    const bool first_has_mtp = model_.architecture().mtp_layers > 0;
    const bool lone_mtp = first_has_mtp != (other.architecture().mtp_layers > 0);
    if (lone_mtp) {
      add(std::string(kMtpRule), cause::kSetAside,
          first_has_mtp ? "only in the first" : "only in the second");
    }
    for (size_t index = 0; index < model_.parameters().size(); ++index) {
      const Role& role = model_[index].role;
      if (lone_mtp && model_.is_mtp(role)) continue;
      const std::optional<size_t> twin = other.find(role);
      if (!twin) {
        unpaired(role, cause::kMissing, "only in the first");
      } else if (model_[index].size != other[*twin].size) {
        unpaired(role, cause::kConfig,
                 fmt::format("shape {} in the first, {} in the second",
                             to_string(model_[index].shape()), to_string(other[*twin].shape())));
      } else if (const Flaws& flaws = first_.source().flaws(index); !flaws.missing.empty()) {
        unpaired(role, cause::kMissing, "in the first, " + flaws.missing);
      } else if (const Flaws& theirs = second_.source().flaws(*twin); !theirs.missing.empty()) {
        unpaired(role, cause::kMissing, "in the second, " + theirs.missing);
      } else {
        pairs.push_back({index, *twin});
      }
    }
    for (const Parameter& parameter : other.parameters()) {
      if (lone_mtp && other.is_mtp(parameter.role)) continue;
      if (!model_.find(parameter.role))
        unpaired(parameter.role, cause::kMissing, "only in the second");
    }
    return pairs;
  }

  // Null unless both models hold it.
  [[nodiscard]] const Difference* difference_of(const Role& role) const {
    const std::optional<size_t> index = model_.find(role);
    if (!index) return nullptr;
    const std::optional<Difference>& difference = differences_[*index];
    return difference ? &*difference : nullptr;
  }

  [[nodiscard]] std::vector<MatchJob> plan_jobs(Search search) const {
    const auto held = [&](const Role& role) { return difference_of(role) != nullptr; };
    const auto unexplained = [&](const Role& role) {
      return difference_of(role)->count != 0 && !difference_of(role)->rounded_to;
    };
    const auto far = [&](const Role& role) {
      // A few rows of a router can trade places and leave it close.
      return unexplained(role) && (search == Search::kThorough || role.kind == Kind::kRouter ||
                                   difference_of(role)->lowest_correlation < kArrangedAlike);
    };
    std::vector<MatchJob> jobs;
    for (const Parameter& parameter : model_.parameters()) {
      const bool follows = parameter.role.bias || parameter.role.kind == Kind::kRouterCorrection;
      if (follows || !held(parameter.role)) continue;
      MatchJob job{confusable_roles(parameter.role), {}};
      if (!std::ranges::all_of(job.weights, held)) job.weights = {parameter.role};
      if (job.weights.front().kind != parameter.role.kind) continue;
      for (const Role& role : job.weights) job.biases.push_back({role.kind, role.layer, true});
      // It has a value for each of the router's rows, as a bias would.
      if (const Role correction = parameter.role.with(Kind::kRouterCorrection);
          parameter.role.kind == Kind::kRouter && held(correction)) {
        job.biases = {correction};
      }
      if (!std::ranges::all_of(job.biases, held)) job.biases.clear();
      job.try_misreadings = std::ranges::any_of(job.weights, far);
      if (std::ranges::any_of(job.weights, unexplained) ||
          std::ranges::any_of(job.biases, unexplained)) {
        jobs.push_back(std::move(job));
      }
    }
    return jobs;
  }

  void match(const std::vector<MatchJob>& jobs) {
    const int count = runner_.workers_for(matching_memory(model_.architecture()));
    std::vector<Worker> firsts = make_workers(count, first_);
    std::vector<Worker> seconds = make_workers(count, second_);
    runner_.for_each(jobs.size(), count, [&](size_t index, size_t worker) {
      for (ParameterMatch& found : match_parameters(jobs[index], first_.source(), second_.source(),
                                                    firsts[worker], seconds[worker])) {
        diagnosis_.matches[found.parameter] = std::move(found);
      }
    });
  }

  void explain(const ParameterPair& pair, const Difference& difference) {
    const Parameter& parameter = model_[pair.first];
    const std::string name = parameter.role.name();
    const size_t before = diagnosis_.findings.size();
    for (const auto& [side, flaws] : {std::pair{"first", &first_.source().flaws(pair.first)},
                                      {"second", &second_.source().flaws(pair.second)}}) {
      if (flaws->transposed.empty()) continue;
      add(name, cause::kTransposed, fmt::format("in the {}, {}", side, flaws->transposed));
    }
    if (difference.count == 0) return;
    if (difference.non_finite[0] + difference.non_finite[1] > 0) {
      add(name, cause::kNonFinite,
          fmt::format("NaN or infinite values: {} in the first, {} in the second",
                      difference.non_finite[0], difference.non_finite[1]));
    }
    const std::optional<ParameterMatch>& found = diagnosis_.matches[pair.first];
    if (found) {
      explain_arrangement(parameter, *found);
      explain_scale(parameter, *found);
      explain_zeros(parameter, *found);
    }
    if (diagnosis_.findings.size() > before) return;

    std::string detail = fmt::format("{} of {} values differ, by up to {:.3g}", difference.count,
                                     parameter.values(), difference.largest);
    if (difference.rounded_to) {
      add(name, cause::kRounded, fmt::format("to {}; {}", name_of(*difference.rounded_to), detail));
    } else if (difference.lowest_correlation >= kQuantizedAlike && is_quantized_twin(pair)) {
      add(name, cause::kRounded, "to mxfp4; " + detail);
    } else {
      add(name, cause::kChanged, detail + (found ? describe_fit(parameter, *found) : ""));
    }
  }

  static std::string describe_fit(const Parameter& parameter, const ParameterMatch& found) {
    if (!parameter.role.is_matrix()) return "";
    for (const Match& match : found.experts) {
      if (!match.doubt.empty()) return "; " + match.doubt;
    }
    return fmt::format("; correlation {:.3f}", lowest_correlation(found.experts));
  }

  static std::string which_experts(const Parameter& parameter, std::span<const int64_t> experts) {
    if (std::ssize(experts) == parameter.size[kExpert]) return "";
    return fmt::format("expert{} {}; ", experts.size() > 1 ? "s" : "", list_ranges(experts));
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
      if (match.expert != expert) {
        note(cause::kExpertsPermuted,
             fmt::format("the second's expert {} is the first's {}", expert, match.expert));
      }
      ++expert;
    }
    for (const auto& [cause, sign] : signs) {
      add(parameter.role.name(), cause,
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
    add(parameter.role.name(), cause::kScaled,
        fmt::format("{}the first is {:.3g} times the second", which_experts(parameter, experts),
                    factor));
  }

  // Not for biases or sinks, which may start at zero and be trained from there.
  void explain_zeros(const Parameter& parameter, const ParameterMatch& found) {
    std::vector<int64_t> experts;
    for (int64_t expert = 0; const Match& match : found.experts) {
      if (match.zeroed) experts.push_back(expert);
      ++expert;
    }
    if (experts.empty() || !(parameter.role.is_matrix() || parameter.role.is_norm())) return;
    add(parameter.role.name(), cause::kAllZero,
        which_experts(parameter, experts) + "on one side, in every value sampled");
  }

  // Judged on a few blocks of each expert. Either side may have been decoded since.
  bool is_quantized_twin(const ParameterPair& pair) {
    const Parameter& parameter = model_[pair.first];
    if (!parameter.role.per_expert() || parameter.size[kColumn] % kMxfp4Block != 0) return false;
    const auto corner = [&](size_t index) {
      std::vector<Element> elements;
      for (int64_t i = 0; i < std::min<int64_t>(parameter.size[kRow], 16) * kMxfp4Block; ++i) {
        elements.push_back({index, i / kMxfp4Block, i % kMxfp4Block});
      }
      return elements;
    };
    const Probe first_probe(first_.source(), corner(pair.first));
    const Probe second_probe(second_.source(), corner(pair.second));
    Worker first{Gatherer(first_)};
    Worker second{Gatherer(second_)};
    for (int64_t expert = 0; expert < parameter.size[kExpert]; ++expert) {
      runner_.poll();
      const std::vector<float> a = first_probe.read(expert, first);
      const std::vector<float> b = second_probe.read(expert, second);
      if (a == b || (!is_mxfp4_of(a, b) && !is_mxfp4_of(b, a))) return false;
    }
    return true;
  }

  CheckedReader& first_;
  CheckedReader& second_;
  Runner& runner_;
  const Model& model_;
  std::vector<std::optional<Difference>> differences_;  // By parameter of the first.
  Diagnosis diagnosis_;
};

}  // namespace

Diagnosis diagnose(CheckedReader& first, CheckedReader& second, Search search, Runner& runner) {
  return Diagnoser(first, second, runner).run(search);
}

}  // namespace reloom

#include "verify/matching.h"

#include <cmath>
#include <random>
#include <set>

#include "base/text.h"
#include "verify/causes.h"
#include "verify/probe.h"
#include "verify/statistics.h"

namespace reloom {
namespace {

constexpr int64_t kSampleSize = 512;
// In standard errors. The best of thousands of unrelated candidates reaches about 4.
constexpr double kLeastSignificance = 6;
constexpr double kLeastLead = 4;
// A fit this good cannot be beaten by another misreading of another expert.
constexpr double kPlainFit = 0.98;

// Every row of a router is an expert, and so must be seen. Where the arrangement is known, a corner
// of each expert tells them apart and spares reading them whole.
std::vector<Element> choose_elements(const Parameter& parameter, size_t index, bool scattered) {
  int64_t rows = parameter.size[kRow];
  int64_t columns = parameter.size[kColumn];
  if (!scattered && parameter.role.per_expert()) {
    columns = std::min<int64_t>(columns, 32);
    rows = std::min(rows, kSampleSize / columns);
  }
  const bool router = parameter.role.kind == Kind::kRouter;
  const int64_t count = std::min(rows * columns, std::max(kSampleSize, router ? 16 * rows : 0));
  std::mt19937_64 random(0);
  std::vector<Element> elements;
  for (int64_t i = 0; i < count; ++i) {
    // One from each of `count` equal stretches.
    const int64_t share = rows * columns / count;
    const int64_t extra = rows * columns % count;
    const int64_t flat = i * share + i * extra / count +
                         static_cast<int64_t>(random() % static_cast<std::uint64_t>(share));
    elements.push_back({index, flat / columns, flat % columns});
  }
  return elements;
}

// One parameter's samples, in the base and under each misreading in the other model.
struct Evidence {
  size_t parameter = 0;
  std::vector<Element> elements;
  // Misreadings that move this parameter's elements alike share a view. View 0 moves none.
  std::vector<std::vector<Element>> views;
  std::vector<size_t> first_misreading;        // By view.
  std::vector<std::optional<size_t>> view_of;  // By misreading.
  std::vector<Sample> base;                    // By expert.
  std::vector<std::vector<Sample>> other;      // By expert, then view.
};

struct Candidate {
  size_t view = 0;
  size_t expert = 0;
  double correlation = -2;
};

class Matcher {
 public:
  Matcher(const Source& other, const Source& base, Worker& other_worker, Worker& base_worker)
      : other_(other), base_(base), other_worker_(other_worker), base_worker_(base_worker) {}

  // `leads` are the matches of the weights that these biases belong to.
  std::vector<ParameterMatch> match(const std::vector<Role>& roles, bool try_misreadings,
                                    std::span<const ParameterMatch> leads) {
    const Model& model = other_.model();
    auto misreadings =
        known_misreadings(model, roles, other_.storage(model.index(roles[0])).interleaved);
    if (roles[0].kind == Kind::kRouter || roles[0].kind == Kind::kRouterCorrection) {
      if (leads.empty()) router_places_ = match_router_rows(roles[0]);
      if (!router_places_.empty()) {
        misreadings.push_back(permuted_rows(model, roles[0], router_places_));
      }
    }
    if (!try_misreadings) misreadings.resize(1);
    misreadings_ = std::make_shared<const std::vector<Misreading>>(std::move(misreadings));
    gather_evidence(roles);

    std::vector<ParameterMatch> matches;
    for (const Evidence& evidence : evidence_) {
      ParameterMatch result{evidence.parameter, misreadings_, {}};
      for (size_t expert = 0; expert < evidence.base.size(); ++expert) {
        Match match = decide(evidence, expert);
        if (!match.doubt.empty() && !model[evidence.parameter].role.is_matrix()) {
          const Match in_place{0, static_cast<int64_t>(expert)};
          match = follow(evidence, expert,
                         leads.empty() ? in_place : leads[matches.size()].experts[expert]);
        }
        result.experts.push_back(std::move(match));
      }
      // Rows were compared as they lie, which says nothing once the matrix proves to be rearranged.
      const auto& causes = (*misreadings_)[result.experts.front().misreading].causes;
      if (leads.empty() && (causes.empty() || causes.front() == cause::kExpertsPermuted)) {
        result.unsure_rows = unsure_rows_;
      }
      matches.push_back(std::move(result));
    }
    check_one_to_one(matches);
    return matches;
  }

 private:
  // Empty unless the rows pair off.
  std::vector<int64_t> match_router_rows(const Role& role) {
    const auto rows_of = [&](const Source& source, Worker& worker) {
      const size_t index = source.model().index(role);
      const auto& size = source.model()[index].size;
      const int64_t columns = std::min(size[kColumn], kSampleSize);
      std::vector<Element> elements;
      for (int64_t i = 0; i < size[kRow] * columns; ++i) {
        elements.push_back({index, i / columns, i % columns});
      }
      return split(Probe(source, elements).read(0, worker), static_cast<size_t>(columns));
    };
    const std::vector<Sample> others = rows_of(other_, other_worker_);
    std::vector<int64_t> places;
    for (const Sample& row : rows_of(base_, base_worker_)) {
      const auto score = [&](const Sample& other) {
        return significance(row.correlation(other), row.values().size());
      };
      const auto own = others.begin() + std::ssize(places);
      const auto best = std::ranges::max_element(others, {}, score);
      // A row stays unless it is clearly elsewhere, so one that drifted cannot hide others' moves.
      const auto place =
          row.correlation(*best) >= kLeastCorrelation && score(*best) - score(*own) >= kLeastLead
              ? best
              : own;
      if (row.correlation(*place) < kLeastCorrelation) unsure_rows_.push_back(std::ssize(places));
      places.push_back(place - others.begin());
    }
    if (std::set(places.begin(), places.end()).size() == places.size()) return places;
    for (int64_t row = 0; row < std::ssize(places); ++row) {
      if (places[static_cast<size_t>(row)] != row) unsure_rows_.push_back(row);
    }
    return {};
  }

  static std::vector<Sample> split(std::span<const float> values, size_t length) {
    std::vector<Sample> samples;
    for (; !values.empty(); values = values.subspan(length))
      samples.emplace_back(values.first(length));
    return samples;
  }

  [[nodiscard]] Evidence plan_views(const Role& role) const {
    const Model& model = other_.model();
    Evidence evidence;
    evidence.parameter = model.index(role);
    evidence.elements =
        choose_elements(model[evidence.parameter], evidence.parameter, misreadings_->size() > 1);
    for (const Misreading& misreading : *misreadings_) {
      std::optional<size_t>& view = evidence.view_of.emplace_back();
      if (!misreading.covers(evidence.parameter)) continue;
      std::vector<Element> moved = evidence.elements;
      for (Element& element : moved) element = misplace(model, misreading, element);
      view = static_cast<size_t>(std::ranges::find(evidence.views, moved) - evidence.views.begin());
      if (*view < evidence.views.size()) continue;
      evidence.views.push_back(std::move(moved));
      evidence.first_misreading.push_back(evidence.view_of.size() - 1);
    }
    return evidence;
  }

  void gather_evidence(const std::vector<Role>& roles) {
    evidence_.clear();
    std::vector<Element> in_base;
    std::vector<Element> in_other;
    for (const Role& role : roles) {
      const Evidence& evidence = evidence_.emplace_back(plan_views(role));
      for (const Element& element : evidence.elements) {
        in_base.push_back({base_.model().index(role), element.row, element.column});
      }
      for (const auto& view : evidence.views)
        in_other.insert(in_other.end(), view.begin(), view.end());
    }
    const Probe base_probe(base_, in_base);
    const Probe other_probe(other_, in_other);
    for (int64_t expert = 0; expert < other_.model()[in_other[0].parameter].size[kExpert];
         ++expert) {
      const std::vector<float> base_values = base_probe.read(expert, base_worker_);
      const std::vector<float> other_values = other_probe.read(expert, other_worker_);
      std::span<const float> base_rest = base_values;
      std::span<const float> other_rest = other_values;
      for (Evidence& evidence : evidence_) {
        const size_t length = evidence.elements.size();
        evidence.base.emplace_back(base_rest.first(length));
        evidence.other.push_back(split(other_rest.first(length * evidence.views.size()), length));
        base_rest = base_rest.subspan(length);
        other_rest = other_rest.subspan(length * evidence.views.size());
      }
    }
  }

  // The best fit first. Of equal ones, the simplest.
  static std::vector<Candidate> rank(const Evidence& evidence, size_t expert) {
    std::vector<Candidate> candidates;
    const auto add = [&](size_t view, size_t other) {
      candidates.push_back(
          {view, other, evidence.base[expert].correlation(evidence.other[other][view])});
    };
    for (size_t view = 0; view < evidence.views.size(); ++view) add(view, expert);
    const Candidate own = *std::ranges::max_element(candidates, {}, &Candidate::correlation);
    for (size_t view = 0; view < evidence.views.size(); ++view) {
      if (own.correlation >= kPlainFit && view != own.view) continue;
      for (size_t other = 0; other < evidence.other.size(); ++other) {
        if (other != expert) add(view, other);
      }
    }
    std::ranges::stable_sort(candidates, std::greater(), &Candidate::correlation);
    return candidates;
  }

  static Match match_at(const Evidence& evidence, size_t expert, const Candidate& place) {
    const Sample& found = evidence.other[place.expert][place.view];
    return {evidence.first_misreading[place.view], static_cast<int64_t>(place.expert),
            found.correlation(evidence.base[expert]), found.scale_from(evidence.base[expert]),
            found.is_zero() != evidence.base[expert].is_zero()};
  }

  [[nodiscard]] std::string describe(const Evidence& evidence, size_t expert,
                                     const Candidate& candidate) const {
    const auto& causes = (*misreadings_)[evidence.first_misreading[candidate.view]].causes;
    std::vector<std::string> words(causes.begin(), causes.end());
    if (candidate.expert != expert) words.push_back(fmt::format("at expert {}", candidate.expert));
    return fmt::format("{:.2f} {}", candidate.correlation,
                       words.empty() ? "as it stands" : join(words, " and "));
  }

  [[nodiscard]] Match decide(const Evidence& evidence, size_t expert) const {
    Match in_place = match_at(evidence, expert, {0, expert});
    // A change of sign is a scale, and not a reason to look elsewhere.
    if (evidence.other[expert][0] == evidence.base[expert] || in_place.scale.value_or(1) < 0) {
      return in_place;
    }
    const std::vector<Candidate> candidates = rank(evidence, expert);
    const Candidate& best = candidates.front();
    const auto rival = std::ranges::find_if(candidates, [&](const Candidate& candidate) {
      return evidence.other[candidate.expert][candidate.view] !=
             evidence.other[best.expert][best.view];
    });
    const auto score = [&](const Candidate& candidate) {
      return significance(candidate.correlation, evidence.elements.size());
    };
    if (best.correlation < kLeastCorrelation || score(best) < kLeastSignificance) {
      in_place.doubt = fmt::format("no known arrangement fits; the best correlation is {}",
                                   describe(evidence, expert, best));
    } else if (rival != candidates.end() && score(best) - score(*rival) < kLeastLead) {
      in_place.doubt =
          fmt::format("two arrangements fit alike, with correlations of {} and {}",
                      describe(evidence, expert, best), describe(evidence, expert, *rival));
    } else {
      return match_at(evidence, expert, best);
    }
    return in_place;
  }

  // A short vector says little by itself. It either moved with its weight, or stayed.
  static Match follow(const Evidence& evidence, size_t expert, const Match& lead) {
    const Candidate moved{evidence.view_of[lead.misreading].value_or(0),
                          static_cast<size_t>(lead.expert)};
    const Sample& if_moved = evidence.other[moved.expert][moved.view];
    const Sample& if_stayed = evidence.other[expert][0];
    const double moved_error = if_moved.squared_distance(evidence.base[expert]);
    const double stayed_error = if_stayed.squared_distance(evidence.base[expert]);
    // One is taken if it is at least 100 times as likely, under normal noise.
    const double factor =
        std::max(2.0, std::pow(100, 2 / static_cast<double>(evidence.elements.size())));
    if (if_moved != if_stayed && moved_error * factor <= stayed_error) {
      return match_at(evidence, expert, moved);
    }
    Match match = match_at(evidence, expert, {0, expert});
    if (if_moved != if_stayed && stayed_error * factor > moved_error) {
      match.doubt = "its weight has a fault, and its own values do not show whether it shares that";
    }
    return match;
  }

  // Whether the choice for one member agrees with the choices for the members that it draws on.
  [[nodiscard]] bool agrees(std::span<const ParameterMatch> matches, size_t member,
                            size_t expert) const {
    const Match& match = matches[member].experts[expert];
    const auto& view =
        evidence_[member].views[evidence_[member].view_of[match.misreading].value_or(0)];
    for (size_t peer = 0; peer < matches.size(); ++peer) {
      if (std::ranges::count(view, evidence_[peer].parameter, &Element::parameter) == 0) continue;
      const Match& theirs = matches[peer].experts[expert];
      const auto& view_of = evidence_[peer].view_of;
      if (theirs.expert != match.expert ||
          view_of[theirs.misreading] != view_of[match.misreading]) {
        return false;
      }
    }
    return true;
  }

  // Undoing the faults must use each value once.
  void check_one_to_one(std::vector<ParameterMatch>& matches) const {
    std::vector<std::vector<size_t>> conflicts(matches.size());
    for (size_t member = 0; member < matches.size(); ++member) {
      std::set<int64_t> taken;
      for (size_t expert = 0; const Match& match : matches[member].experts) {
        if (!taken.insert(match.expert).second || !agrees(matches, member, expert))
          conflicts[member].push_back(expert);
        ++expert;
      }
    }
    for (size_t member = 0; member < matches.size(); ++member) {
      if (conflicts[member].empty()) continue;
      // Where experts began alike, all fit the least trained one best. That is no fault.
      for (size_t expert = 0; Match & match : matches[member].experts) {
        Match in_place = match_at(evidence_[member], expert, {0, expert});
        in_place.doubt = match.doubt;
        if (in_place.correlation >= kLeastCorrelation) match = std::move(in_place);
        ++expert;
      }
      for (const size_t expert : conflicts[member]) {
        std::string& doubt = matches[member].experts[expert].doubt;
        if (doubt.empty())
          doubt = "some values are there twice and others not at all, so nothing undoes it";
      }
    }
  }

  const Source& other_;
  const Source& base_;
  Worker& other_worker_;
  Worker& base_worker_;
  std::vector<int64_t> router_places_;
  std::vector<int64_t> unsure_rows_;
  std::shared_ptr<const std::vector<Misreading>> misreadings_;
  std::vector<Evidence> evidence_;
};

}  // namespace

std::vector<ParameterMatch> match_parameters(const MatchJob& job, const Source& other,
                                             const Source& base, Worker& other_worker,
                                             Worker& base_worker) {
  Matcher matcher(other, base, other_worker, base_worker);
  std::vector<ParameterMatch> matches = matcher.match(job.weights, job.try_misreadings, {});
  if (job.biases.empty()) return matches;
  const auto biases = matcher.match(job.biases, true, matches);
  matches.insert(matches.end(), biases.begin(), biases.end());
  return matches;
}

int64_t matching_memory(const Architecture& architecture) {
  constexpr int64_t kViews = 100;  // Of a gate and its up together.
  return 16 * kMiB + architecture.experts * kViews * kSampleSize * int64_t{sizeof(float)};
}

}  // namespace reloom

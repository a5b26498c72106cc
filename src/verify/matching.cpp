#include "verify/matching.h"

#include <cmath>
#include <random>
#include <set>
#include <tuple>

#include "base/stop_point.h"
#include "base/text.h"
#include "kernels/reductions.h"
#include "verify/causes.h"
#include "verify/lookalikes.h"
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
constexpr size_t kPilotExperts = 8;

// Every row of a router is an expert, and so must be seen. Where the arrangement is known, a corner
// of each expert tells them apart and spares reading them whole.
std::vector<Element> choose_elements(const Parameter& parameter, size_t index, bool scattered) {
  int64_t rows = parameter.size[kRow];
  int64_t columns = parameter.size[kColumn];
  if (!scattered && parameter.per_expert) {
    columns = std::min<int64_t>(columns, 32);
    rows = std::min(rows, kSampleSize / columns);
  }
  const bool router = parameter.use == Use::kRouter;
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

// A place in the other model where one of the base's experts may lie.
struct Candidate {
  size_t view = 0;
  size_t expert = 0;
  double correlation = -2;
  std::uint64_t digest = 0;  // Of the values there.
};

// What is kept of all the candidates for one of the base's experts.
struct Contest {
  Match in_place;
  bool settled = false;  // By the values in its own place.
  Candidate best;
  Match at_best;                   // Only if it fits well enough to be accepted.
  std::optional<Candidate> rival;  // The best one that has other values.
};

// One parameter's samples in the base, and how those of the other model fit them. The latter are
// not kept, since each expert has one for each misreading.
struct Evidence {
  size_t parameter = 0;
  bool is_norm = false;
  std::vector<Element> elements;
  // Misreadings that move this parameter's elements alike share a view. View 0 moves none.
  std::vector<size_t> first_misreading;        // By view.
  std::vector<std::set<size_t>> draws_on;      // By view: the parameters that it reads.
  std::vector<std::optional<size_t>> view_of;  // By misreading.
  size_t offset = 0;                           // Of its views, among those of all parameters.
  std::vector<Sample> base;                    // By expert.
  std::vector<Contest> contests;               // By expert.
  std::set<size_t> fruitful = {0};             // The views worth a thorough search.

  [[nodiscard]] size_t views() const { return first_misreading.size(); }
  // From all that was read of one of the other model's experts.
  [[nodiscard]] Sample sample(std::span<const float> values, size_t view) const {
    return Sample(values.subspan(offset + view * elements.size(), elements.size()));
  }

  [[nodiscard]] Match match_at(size_t expert, const Candidate& place, const Sample& found) const {
    if (const float shift = is_norm ? found.shift_from(base[expert]) : 0; shift != 0) {
      // A norm that starts out constant correlates with nothing.
      return {.misreading = first_misreading[place.view], .shift = shift};
    }
    return {first_misreading[place.view],
            static_cast<int64_t>(place.expert),
            found.correlation(base[expert]),
            found.scale_from(base[expert]),
            found.is_zero() != base[expert].is_zero(),
            {},
            base[expert].is_zero()};
  }

  // Returns the correlation.
  double offer(size_t expert, Candidate candidate, const Sample& found) {
    // Of equal fits, the simplest wins.
    const auto rank = [&](const Candidate& c) {
      return std::tuple(-c.correlation, c.expert != expert, c.view, c.expert);
    };
    candidate.correlation = base[expert].correlation(found);
    Contest& contest = contests[expert];
    const bool has_other_values = candidate.digest != contest.best.digest;
    if (rank(candidate) < rank(contest.best)) {
      if (has_other_values && contest.best.correlation >= -1) contest.rival = contest.best;
      contest.best = candidate;
      if (candidate.correlation >= kLeastCorrelation) {
        contest.at_best = match_at(expert, candidate, found);
      }
    } else if (has_other_values && (!contest.rival || rank(candidate) < rank(*contest.rival))) {
      contest.rival = candidate;
    }
    return candidate.correlation;
  }

  // Offers each view of one of the other model's experts to its counterpart and its lookalikes.
  void weigh(size_t expert, std::span<const float> values, Lookalikes& lookalikes) {
    std::vector<Sample> samples;
    std::vector<Candidate> places;
    for (size_t view = 0; view < views(); ++view) {
      const Sample& found = samples.emplace_back(sample(values, view));
      const auto [even, odd] = hash_values(
          {std::as_bytes(found.values()).data(), std::ssize(found.values())}, {{0, 1}, 2});
      Candidate& place = places.emplace_back(Candidate{view, expert, 0, even + odd});
      place.correlation = offer(expert, place, found);
    }
    Contest& contest = contests[expert];
    contest.in_place = match_at(expert, places[0], samples[0]);
    // A change of sign is a scale, and not a reason to look elsewhere.
    contest.settled = samples[0] == base[expert] || contest.in_place.scale.value_or(1) < 0 ||
                      contest.in_place.shift != 0;
    const Candidate own = *std::ranges::max_element(places, {}, &Candidate::correlation);
    for (const Candidate& place : places) {
      if (own.correlation >= kPlainFit && place.view != own.view) continue;
      // A misreading seldom spares the first experts.
      const bool thorough = expert < kPilotExperts || fruitful.contains(place.view);
      for (const size_t other : lookalikes.find(samples[place.view], thorough)) {
        const double fit =
            other == expert ? place.correlation : offer(other, place, samples[place.view]);
        if (fit >= kLeastCorrelation) fruitful.insert(place.view);
      }
    }
  }
};

class Matcher {
 public:
  Matcher(const Source& other, const Source& base, Worker& other_worker, Worker& base_worker)
      : other_(other), base_(base), other_worker_(other_worker), base_worker_(base_worker) {}

  // `leads` are the matches of the weights that these biases belong to.
  std::vector<ParameterMatch> match(const std::vector<size_t>& members, bool try_misreadings,
                                    std::span<const ParameterMatch> leads) {
    const Model& model = other_.model();
    auto misreadings = known_misreadings(model, members, other_.storage(members[0]).interleaved);
    if (model[members[0]].use == Use::kRouter) {
      if (leads.empty()) router_places_ = match_router_rows(members[0]);
      if (!router_places_.empty()) {
        misreadings.push_back(permuted_rows(model, members[0], router_places_));
      }
    }
    if (!try_misreadings) misreadings.resize(1);
    misreadings_ = std::make_shared<const std::vector<Misreading>>(std::move(misreadings));
    const Probe probe = gather_evidence(members);

    std::vector<ParameterMatch> matches;
    for (const Evidence& evidence : evidence_) {
      ParameterMatch result{evidence.parameter, misreadings_, {}};
      for (size_t expert = 0; expert < evidence.base.size(); ++expert) {
        Match match = decide(evidence, expert);
        if (!match.doubt.empty() && !model[evidence.parameter].is_matrix()) {
          const Match in_place{0, static_cast<int64_t>(expert)};
          match = follow(evidence, probe, expert,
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
    for (size_t expert = 0; expert < matches.front().experts.size(); ++expert) {
      unify(matches, expert);
    }
    check_one_to_one(matches);
    return matches;
  }

 private:
  // Empty unless the rows pair off.
  std::vector<int64_t> match_router_rows(size_t router) {
    const auto rows_of = [&](const Source& source, Worker& worker) {
      const size_t index = source.model().index(other_.model()[router].name);
      const auto& size = source.model()[index].size;
      const int64_t columns = std::min(size[kColumn], kSampleSize);
      std::vector<Sample> rows;
      std::vector<Element> elements;
      for (int64_t row = 0; row < size[kRow]; ++row) {
        elements.clear();
        for (int64_t column = 0; column < columns; ++column)
          elements.push_back({index, row, column});
        rows.emplace_back(Probe(source, elements).read(0, worker));
      }
      return rows;
    };
    const std::vector<Sample> others = rows_of(other_, other_worker_);
    Lookalikes lookalikes(others);
    std::vector<int64_t> places;
    for (const Sample& row : rows_of(base_, base_worker_)) {
      stop_point();
      const auto score = [&](const Sample& other) {
        return significance(row.correlation(other), row.values().size());
      };
      const auto own = others.begin() + std::ssize(places);
      auto best = own;
      for (const size_t other : lookalikes.find(row)) {
        if (score(others[other]) > score(*best))
          best = others.begin() + static_cast<int64_t>(other);
      }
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

  // Adds the elements of each view to `all`.
  [[nodiscard]] Evidence plan_views(size_t parameter, std::vector<Element>& all) const {
    const Model& model = other_.model();
    Evidence evidence;
    evidence.parameter = parameter;
    evidence.is_norm = model[parameter].use == Use::kNorm && !model[parameter].bias;
    evidence.elements =
        choose_elements(model[evidence.parameter], evidence.parameter, misreadings_->size() > 1);
    evidence.offset = all.size();
    for (const Misreading& misreading : *misreadings_) {
      std::optional<size_t>& view_of = evidence.view_of.emplace_back();
      if (!misreading.covers(evidence.parameter)) continue;
      const std::vector<Element> moved = misplace(model, misreading, evidence.elements);
      const auto is_new = [&](size_t view) {
        return !std::ranges::equal(
            moved, std::span(all).subspan(evidence.offset + view * moved.size(), moved.size()));
      };
      size_t view = 0;
      while (view < evidence.views() && is_new(view)) ++view;
      view_of = view;
      if (view < evidence.views()) continue;
      all.insert(all.end(), moved.begin(), moved.end());
      evidence.first_misreading.push_back(evidence.view_of.size() - 1);
      std::set<size_t>& parameters = evidence.draws_on.emplace_back();
      for (const Element& element : moved) parameters.insert(element.parameter);
    }
    return evidence;
  }

  // Returns what reads all views of an expert of the other model.
  Probe plan_evidence(const std::vector<size_t>& members) {
    evidence_.clear();
    std::vector<Element> elements;
    for (const size_t member : members) evidence_.push_back(plan_views(member, elements));
    return {other_, elements};
  }

  void read_base(size_t experts) {
    std::vector<Element> elements;
    for (const Evidence& evidence : evidence_) {
      const size_t index = base_.model().index(other_.model()[evidence.parameter].name);
      for (const Element& element : evidence.elements) {
        elements.push_back({index, element.row, element.column});
      }
    }
    const Probe probe(base_, elements);
    for (size_t expert = 0; expert < experts; ++expert) {
      const std::vector<float> values = probe.read(static_cast<int64_t>(expert), base_worker_);
      std::span<const float> rest = values;
      for (Evidence& evidence : evidence_) {
        evidence.base.emplace_back(rest.first(evidence.elements.size()));
        rest = rest.subspan(evidence.elements.size());
      }
    }
  }

  Probe gather_evidence(const std::vector<size_t>& members) {
    Probe probe = plan_evidence(members);
    const auto experts = static_cast<size_t>(other_.model()[evidence_[0].parameter].size[kExpert]);
    read_base(experts);
    std::vector<Lookalikes> lookalikes;
    for (Evidence& evidence : evidence_) {
      evidence.contests.resize(experts);
      lookalikes.emplace_back(evidence.base);
    }
    for (size_t expert = 0; expert < experts; ++expert) {
      stop_point();
      const std::vector<float> values = probe.read(static_cast<int64_t>(expert), other_worker_);
      for (size_t member = 0; member < evidence_.size(); ++member) {
        evidence_[member].weigh(expert, values, lookalikes[member]);
      }
    }
    return probe;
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
    const Contest& contest = evidence.contests[expert];
    Match in_place = contest.in_place;
    if (contest.settled) return in_place;
    const Candidate& best = contest.best;
    const std::optional<Candidate>& rival = contest.rival;
    const auto score = [&](const Candidate& candidate) {
      return significance(candidate.correlation, evidence.elements.size());
    };
    if (best.correlation < kLeastCorrelation || score(best) < kLeastSignificance) {
      in_place.doubt = fmt::format("no known arrangement fits; the best correlation is {}",
                                   describe(evidence, expert, best));
    } else if (rival && score(best) - score(*rival) < kLeastLead) {
      in_place.doubt =
          fmt::format("two arrangements fit alike, with correlations of {} and {}",
                      describe(evidence, expert, best), describe(evidence, expert, *rival));
    } else {
      return contest.at_best;
    }
    return in_place;
  }

  // A short vector says little by itself. It either moved with its weight, or stayed.
  Match follow(const Evidence& evidence, const Probe& probe, size_t expert, const Match& lead) {
    const Candidate moved{evidence.view_of[lead.misreading].value_or(0),
                          static_cast<size_t>(lead.expert)};
    Match match = evidence.contests[expert].in_place;
    if (moved.view == 0 && moved.expert == expert) return match;
    const Sample if_moved = evidence.sample(probe.read(lead.expert, other_worker_), moved.view);
    const Sample if_stayed = evidence.sample(probe.read(match.expert, other_worker_), 0);
    const double moved_error = if_moved.squared_distance(evidence.base[expert]);
    const double stayed_error = if_stayed.squared_distance(evidence.base[expert]);
    // One is taken if it is at least 100 times as likely, under normal noise.
    const double factor =
        std::max(2.0, std::pow(100, 2 / static_cast<double>(evidence.elements.size())));
    if (if_moved != if_stayed && moved_error * factor <= stayed_error) {
      return evidence.match_at(expert, moved, if_moved);
    }
    if (if_moved != if_stayed && stayed_error * factor > moved_error) {
      match.doubt = "its weight has a fault, and its own values do not show whether it shares that";
    }
    return match;
  }

  // Whether the choice for one member agrees with the choices for the members that it draws on.
  [[nodiscard]] bool agrees(std::span<const ParameterMatch> matches, size_t member,
                            size_t expert) const {
    const Match& match = matches[member].experts[expert];
    const std::set<size_t>& draws_on =
        evidence_[member].draws_on[evidence_[member].view_of[match.misreading].value_or(0)];
    for (size_t peer = 0; peer < matches.size(); ++peer) {
      if (!draws_on.contains(evidence_[peer].parameter)) continue;
      const Match& theirs = matches[peer].experts[expert];
      const auto& view_of = evidence_[peer].view_of;
      if (theirs.expert != match.expert ||
          view_of[theirs.misreading] != view_of[match.misreading]) {
        return false;
      }
    }
    return true;
  }

  // Each member names the first misreading that moves it so. Among many parts, that may be one
  // which moves the others otherwise, so this looks for a single one that explains them all.
  void unify(std::vector<ParameterMatch>& matches, size_t expert) const {
    const auto holds_for_all = [&](auto holds) {
      size_t member = 0;
      while (member < matches.size() && holds(member)) ++member;
      return member == matches.size();
    };
    if (holds_for_all([&](size_t member) { return agrees(matches, member, expert); })) return;
    for (size_t misreading = 0; misreading < misreadings_->size(); ++misreading) {
      const auto explains = [&](size_t member) {
        const auto& view_of = evidence_[member].view_of;
        return view_of[misreading].value_or(0) ==
               view_of[matches[member].experts[expert].misreading];
      };
      if (!holds_for_all(explains)) continue;
      for (ParameterMatch& found : matches) {
        size_t& own = found.experts[expert].misreading;
        if (own != 0) own = misreading;
      }
      return;
    }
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
        Match in_place = evidence_[member].contests[expert].in_place;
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

int64_t matching_memory(const Model& model) {
  // The base's samples of a gate and its up, or the rows of both routers.
  const int64_t each = kSampleSize * int64_t{sizeof(float)} + int64_t{sizeof(Contest)};
  int64_t experts = 0;
  for (const Parameter& parameter : model.parameters()) {
    experts = std::max(experts, parameter.size[kExpert]);
  }
  // The rest is mostly where to find the elements of a hundred views.
  return 2 * (experts * each + Lookalikes::bytes_for(experts) + Gatherer::kScratch) + 6 * kMiB;
}

}  // namespace reloom

#include "verify/carried.h"

#include <algorithm>
#include <set>
#include <utility>

#include "models/tensor_names.h"
#include "source/flat.h"
#include "source/replicas.h"
#include "verify/carried_views.h"
#include "verify/causes.h"
#include "verify/opaque.h"

namespace reloom {
namespace {

bool is_turn_of(const Parameter& own, const Parameter& other) {
  if (!can_turn(own) || !can_turn(other)) return false;
  Dims shape = own.shape;
  std::swap(shape[shape.size() - 2], shape.back());
  return shape == other.shape;
}

std::vector<ParameterPair> with_twins(const Model& first, const Model& second,
                                      std::span<const size_t> parameters) {
  std::vector<ParameterPair> pairs;
  for (const size_t index : parameters) pairs.push_back({index, second.index(first[index].name)});
  return pairs;
}

bool has_finding(std::span<const Finding> findings, const std::string& name) {
  return std::ranges::find(findings, name, &Finding::parameter) != findings.end();
}

}  // namespace

bool are_carried(const Checkpoint& first, const Checkpoint& second) {
  const bool carried = first.model().is_carried();
  if (carried == second.model().is_carried()) return carried;
  const Checkpoint& known = carried ? second : first;
  fail(
      "the {} model is carried and the other is of the family {}, so their parameters have other "
      "names. {}",
      kSides[carried ? 0 : 1], known.model().model_type(),
      known.layout == "hf" ? "Give --carry to compare their stored tensors"
                           : "Convert that one --to hf, and then give --carry");
}

CarriedComparison::CarriedComparison(const Checkpoint& first, const Checkpoint& second,
                                     Search search, Runner& runner)
    : sides_{&first, &second}, runner_(runner) {
  wholes_ = {&read(first.source), &read(second.source)};
  for (size_t side = 0; side < 2; ++side) {
    check_replicas(*wholes_[side], runner);
    for (size_t index = 0; const Parameter& parameter : sides_[side]->model().parameters()) {
      if (const std::optional<size_t> twin = sides_[1 - side]->model().find(parameter.name);
          !twin) {
        note_absence(side, index);
      } else if (side == 0) {
        pair(index, *twin);
      }
      ++index;
    }
  }
  compare_bytes();
  if (!turned_.empty()) wholes_[0] = &read(turned_source(*first.source, turned_));
  compare_floats(search);
  for (CheckedReader* reader : wholes_) reader->settle(&runner);
}

CheckedReader& CarriedComparison::read(std::shared_ptr<const Source> source) {
  return readers_.emplace_back(*sources_.emplace_back(std::move(source)));
}

void CarriedComparison::add(const std::string& name, std::string_view cause, std::string detail) {
  diagnosis_.findings.push_back({name, std::string(cause), std::move(detail)});
}

void CarriedComparison::unpaired(const std::string& name, std::string_view cause,
                                 std::string detail) {
  add(name, cause, std::move(detail));
  diagnosis_.alike = false;
}

void CarriedComparison::other_shapes(const std::string& name) {
  const auto shape_in = [&](const Model& model) {
    return to_string(model[model.index(name)].shape);
  };
  unpaired(name, cause::kConfig,
           fmt::format("shape {} in the first, {} in the second", shape_in(sides_[0]->model()),
                       shape_in(sides_[1]->model())));
}

void CarriedComparison::transposed(const std::string& name) {
  const auto shape_in = [&](const Model& model) {
    return to_string(model[model.index(name)].shape);
  };
  add(name, cause::kTransposed,
      fmt::format("the first's {} holds the second's {}, turned", shape_in(sides_[0]->model()),
                  shape_in(sides_[1]->model())));
}

void CarriedComparison::pair(size_t index, size_t twin) {
  const Source& first = *sides_[0]->source;
  const Source& second = *sides_[1]->source;
  const Parameter& own = first.model()[index];
  const Parameter& other = second.model()[twin];
  if (const std::string& lack = first.flaws(index).missing; !lack.empty()) {
    return unpaired(own.name, cause::kMissing, "in the first, " + lack);
  }
  if (const std::string& lack = second.flaws(twin).missing; !lack.empty()) {
    return unpaired(own.name, cause::kMissing, "in the second, " + lack);
  }
  const bool same_shape = own.shape == other.shape;
  if (!same_shape && !is_turn_of(own, other)) return other_shapes(own.name);
  if (own.values() == 0 && !same_shape) return other_shapes(own.name);
  if (is_opaque(first, index) || is_opaque(second, twin)) {
    const std::array dtypes = {reading_dtype(first, index), reading_dtype(second, twin)};
    if (dtypes[0] != dtypes[1]) {
      return unpaired(own.name, cause::kConfig,
                      fmt::format("dtype {} in the first, {} in the second", name_of(dtypes[0]),
                                  name_of(dtypes[1])));
    }
    (same_shape ? opaque_ : opaque_turned_).push_back(index);
  } else if (own.values() != 0) {
    floats_.push_back(index);
    if (!same_shape) turned_.push_back(index);
  }
}

// A trainer saves a tied tensor under each of its names, and transformers under one.
void CarriedComparison::note_absence(size_t side, size_t index) {
  const Source& source = *sides_[side]->source;
  const Checkpoint& other = *sides_[1 - side];
  const Parameter& lone = source.model()[index];
  const auto may_be_tied = [&](size_t parameter) {
    const std::string& name = source.model()[parameter].name;
    return (is_embedding_name(name) ||
            (is_head_name(name) && declares_tie(*other.config) != false)) &&
           source.flaws(parameter).missing.empty() && !is_opaque(source, parameter);
  };
  const size_t candidates = may_be_tied(index) ? source.model().parameters().size() : 0;
  for (size_t original = 0; original < candidates; ++original) {
    const Parameter& candidate = source.model()[original];
    if (candidate.shape != lone.shape || !may_be_tied(original) ||
        !other.model().find(candidate.name)) {
      continue;
    }
    const ParameterPair copy{index, original};
    if (compare_values(*wholes_[side], *wholes_[side], {&copy, 1}, runner_)[0].count == 0) return;
  }
  unpaired(lone.name, cause::kMissing, fmt::format("only in the {}", kSides[side]));
}

// Bytes have no likeness, so only an exact transpose is known for one.
void CarriedComparison::compare_bytes() {
  const Model& first = sides_[0]->model();
  const Model& second = sides_[1]->model();
  std::vector<Finding> findings =
      compare_opaque(*wholes_[0], *wholes_[1], with_twins(first, second, opaque_), runner_);
  std::vector<size_t> candidates = opaque_turned_;
  for (const Finding& finding : findings) {
    const size_t index = first.index(finding.parameter);
    if (finding.cause == cause::kChanged && is_turn_of(first[index], first[index])) {
      candidates.push_back(index);
    }
  }
  if (!candidates.empty()) {
    const std::vector<Finding> unlike =
        compare_opaque(read(turned_source(*sides_[0]->source, candidates)), *wholes_[1],
                       with_twins(first, second, candidates), runner_);
    for (const size_t index : candidates) {
      const std::string& name = first[index].name;
      if (!has_finding(unlike, name)) {
        std::erase_if(findings, [&](const Finding& finding) { return finding.parameter == name; });
        transposed(name);
        turned_.push_back(index);
      } else if (!is_turn_of(first[index], first[index])) {
        other_shapes(name);
      }
    }
  }
  diagnosis_.findings.insert(diagnosis_.findings.end(), findings.begin(), findings.end());
}

void CarriedComparison::compare_floats(Search search) {
  const std::vector<Parameter> forms = diagnosed_forms(turned().model(), floats_);
  for (size_t side = 0; side < 2; ++side)
    views_[side] = &read(viewed_source(*wholes_[side], forms));
  Diagnosis found = diagnose(view(0), view(1), search, runner_);
  for (const size_t index : turned_) {
    const std::string& name = turned().model()[index].name;
    const std::optional<size_t> viewed = view(0).source().model().find(name);
    if (!viewed) continue;
    // The shapes only suggest it. The values must agree.
    const std::optional<ParameterMatch>& matched = found.matches[*viewed];
    const auto fits = [](const Match& match) {
      return match.doubt.empty() && (match.correlation >= kLeastCorrelation || match.scale);
    };
    const bool agrees = !matched || std::ranges::all_of(matched->experts, fits);
    std::erase_if(found.findings, [&](const Finding& finding) {
      return finding.parameter == name &&
             (!agrees || finding.cause == cause::kChanged || finding.cause == cause::kRounded ||
              finding.cause == cause::kTransposed);
    });
    agrees ? transposed(name) : other_shapes(name);
  }
  diagnosis_.findings.insert(diagnosis_.findings.end(), found.findings.begin(),
                             found.findings.end());
  diagnosis_.matches = std::move(found.matches);
}

std::vector<std::string> CarriedComparison::changed_opaque() const {
  std::vector<std::string> names;
  for (const Finding& finding : diagnosis_.findings) {
    if (finding.cause != cause::kChanged) continue;
    if (is_opaque(turned(), turned().model().index(finding.parameter))) {
      names.push_back(finding.parameter);
    }
  }
  return names;
}

std::vector<std::string> CarriedComparison::doubts() const {
  const Model& model = turned().model();
  const Model& viewed = views_[0]->source().model();
  std::vector<std::string> doubts;
  for (const std::string& name : changed_opaque()) {
    if (model[model.index(name)].shape.size() < 2) continue;
    doubts.push_back(name + " (its bytes differ, and only their decoder could tell why)");
  }
  // Slices that moved together with a router leave a model working. Undoing half would break it.
  std::set<std::string> unsettled;
  for (const std::optional<ParameterMatch>& stack : diagnosis_.matches) {
    if (!stack) continue;
    const int64_t slices = std::ssize(stack->experts);
    std::set<int64_t> moved;
    for (int64_t slice = 0; slice < slices; ++slice) {
      if (stack->experts[static_cast<size_t>(slice)].expert != slice) moved.insert(slice);
    }
    if (moved.empty()) continue;
    for (const std::optional<ParameterMatch>& found : diagnosis_.matches) {
      if (!found) continue;
      const Parameter& form = viewed[found->parameter];
      if (form.per_expert || layer_of(form.name) != layer_of(viewed[stack->parameter].name) ||
          std::ranges::count(model[model.index(form.name)].shape, slices) == 0) {
        continue;
      }
      const auto is_moved = [&](int64_t row) { return moved.contains(row); };
      if (form.use != Use::kRouter || form.size[kRow] != slices ||
          std::ranges::any_of(found->unsure_rows, is_moved)) {
        unsettled.insert(form.name);
      }
    }
  }
  for (const std::string& name : unsettled) {
    doubts.push_back(name + " (slices beside it moved, and it does not show whether it did too)");
  }
  return doubts;
}

}  // namespace reloom

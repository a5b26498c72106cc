#include "verify/calibrated_scales.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>

#include "base/json.h"
#include "checkpoint/calibration.h"
#include "models/quantization.h"
#include "models/tensor_names.h"
#include "source/flat.h"
#include "verify/causes.h"
#include "verify/compare.h"
#include "verify/opaque.h"

namespace reloom {
namespace {

int64_t count_unusable(const Model& model, size_t index, Worker& worker) {
  constexpr int64_t kStep = 16 * kKiB;
  const Parameter& scale = model[index];
  // Calibration leaves zero to an expert that no token chose, and engines take the others' largest.
  const bool may_be_zero = !experts_module(scale.name).empty();
  const auto is_unusable = [&](float value) {
    return !std::isfinite(value) ||
           (scale.name.ends_with("scale") && (value < 0 || (value == 0 && !may_be_zero)));
  };
  int64_t count = 0;
  std::vector<float> values;
  for (int64_t at = 0; at < scale.values(); at += kStep) {
    values.resize(static_cast<size_t>(std::min(kStep, scale.values() - at)));
    gather_flat(worker, model, index, {at, std::ssize(values)}, DType::kF32,
                reinterpret_cast<std::byte*>(values.data()));
    count += std::ranges::count_if(values, is_unusable);
  }
  return count;
}

bool have_one_config(const Checkpoint& first, const Checkpoint& second) {
  const auto settings_of = [](const Checkpoint& checkpoint) {
    return with_quantization_on_top(*checkpoint.config).value("quantization_config", Json());
  };
  return settings_of(first) == settings_of(second);
}

// A layer that it lacks as a whole has a finding of its own.
bool holds_module_of(const Checkpoint& checkpoint, std::string_view scale) {
  const std::string stem = std::string(parent_of(scale)) + ".";
  const Container& container = checkpoint.source->container();
  const auto next = container.lower_bound(stem);
  return next != container.end() && next->first.starts_with(stem);
}

void add_differences(const Source& first, const Source& second, Runner& runner,
                     std::vector<Finding>& findings) {
  const auto add = [&](size_t index, const std::string& how) {
    findings.push_back({first.model()[index].name, std::string(cause::kChanged),
                        how + "; it is calibrated, and logits do not show it"});
  };
  std::vector<ParameterPair> floats;
  std::vector<ParameterPair> opaque;
  for (size_t index = 0; index < first.model().parameters().size(); ++index) {
    const Parameter& scale = first.model()[index];
    const std::optional<size_t> twin = second.model().find(scale.name);
    if (!twin) continue;
    const bool as_bytes = is_opaque(first, index) || is_opaque(second, *twin);
    if (scale.size != second.model()[*twin].size ||
        (as_bytes && reading_dtype(first, index) != reading_dtype(second, *twin))) {
      add(index, "its shape or dtype differs");
    } else if (scale.values() != 0) {
      (as_bytes ? opaque : floats).push_back({index, *twin});
    }
  }
  CheckedReader first_reader(first);
  CheckedReader second_reader(second);
  const auto differences = compare_values(first_reader, second_reader, floats, runner);
  for (size_t pair = 0; pair < floats.size(); ++pair) {
    if (differences[pair].count == 0) continue;
    add(floats[pair].first, fmt::format("it differs by up to {:.3g}", differences[pair].largest));
  }
  for (const Finding& finding : compare_opaque(first_reader, second_reader, opaque, runner)) {
    add(first.model().index(finding.parameter), finding.detail);
  }
}

}  // namespace

std::vector<Finding> check_calibration(const Checkpoint& checkpoint, Runner& runner) {
  if (checkpoint.calibration.empty()) return {};
  const std::shared_ptr<const Source> scales = calibration_source(checkpoint);
  const Source& source = *scales;
  CheckedReader reader(source);
  std::vector<Finding> findings = check_opaque(reader, opaque_parameters(source), runner);
  Worker worker{Gatherer(reader)};
  for (size_t index = 0; index < source.model().parameters().size(); ++index) {
    runner.poll();
    if (is_opaque(source, index)) continue;
    const Parameter& scale = source.model()[index];
    if (const int64_t count = count_unusable(source.model(), index, worker); count != 0) {
      findings.push_back({scale.name, std::string(cause::kBadScale),
                          fmt::format("{} of {} calibrated values {} not finite and positive",
                                      count, scale.values(), count == 1 ? "is" : "are")});
    }
  }
  reader.settle(&runner);
  return findings;
}

std::vector<Finding> compare_calibration(const Checkpoint& first, const Checkpoint& second,
                                         Runner& runner) {
  const std::array sides = {&first, &second};
  const bool alike = have_one_config(first, second);
  std::vector<Finding> findings;
  for (size_t side = 0; side < 2; ++side) {
    for (Finding& finding : check_calibration(*sides[side], runner)) {
      finding.detail = fmt::format("in the {}, {}", kSides[side], finding.detail);
      findings.push_back(std::move(finding));
    }
    if (!alike) continue;
    const Checkpoint& other = *sides[1 - side];
    for (const auto& [name, tensor] : sides[side]->calibration) {
      if (other.calibration.contains(name) || !holds_module_of(other, name)) continue;
      findings.push_back(
          {name, std::string(cause::kMissing), fmt::format("only in the {}", kSides[side])});
    }
  }
  if (alike && !first.calibration.empty() && !second.calibration.empty()) {
    add_differences(*calibration_source(first), *calibration_source(second), runner, findings);
  }
  return findings;
}

}  // namespace reloom

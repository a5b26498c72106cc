#include "verify/verify.h"

#include "models/config.h"
#include "plan/replicas.h"
#include "verify/compare.h"

namespace reloom {

Verdict verify_sources(const Source& first, const Source& second, const RunOptions& run) {
  Runner runner(run);
  const Model& a = first.model();
  const Model& b = second.model();
  Verdict verdict;
  for (const auto& [setting, left, right] : compare_settings(a.architecture(), b.architecture())) {
    verdict.findings.push_back(
        {setting, "config", fmt::format("{} in the first, {} in the second", left, right)});
  }
  std::vector<ParameterPair> pairs;
  for (size_t index = 0; index < a.parameters().size(); ++index) {
    const Role& role = a[index].role;
    const std::optional<size_t> other = b.find(role);
    if (!other) {
      verdict.findings.push_back({role.name(), "missing", "only in the first"});
    } else if (a[index].size != b[*other].size) {
      verdict.findings.push_back(
          {role.name(), "config",
           fmt::format("shape {} in the first, {} in the second", to_string(a[index].shape()),
                       to_string(b[*other].shape()))});
    } else {
      pairs.push_back({index, *other});
    }
  }
  for (const Parameter& parameter : b.parameters()) {
    if (a.find(parameter.role)) continue;
    verdict.findings.push_back({parameter.role.name(), "missing", "only in the second"});
  }

  CheckedReader first_reader(first);
  CheckedReader second_reader(second);
  check_replicas(first_reader, runner);
  check_replicas(second_reader, runner);
  const std::vector<Difference> differences =
      compare_values(first_reader, second_reader, pairs, runner);
  for (size_t pair = 0; pair < pairs.size(); ++pair) {
    const auto [count, largest] = differences[pair];
    if (count == 0) continue;
    const Parameter& parameter = a[pairs[pair].first];
    verdict.findings.push_back({parameter.role.name(), "changed",
                                fmt::format("{} of {} values differ, by up to {:.3g}", count,
                                            parameter.values(), largest)});
  }
  verdict.same = verdict.findings.empty();
  return verdict;
}

}  // namespace reloom

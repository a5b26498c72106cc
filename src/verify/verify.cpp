#include "verify/verify.h"

#include <cmath>

#include "plan/replicas.h"
#include "verify/causes.h"
#include "verify/diagnose.h"
#include "verify/health.h"
#include "verify/logits.h"

namespace reloom {
namespace {

void check_gate(const VerifyOptions& options) {
  if (!options.max_kl) return;
  if (!options.logits && !options.against) fail("--max-kl needs --logits or --against");
  if (!std::isfinite(*options.max_kl) || *options.max_kl < 0) {
    fail("--max-kl must be a number from 0 up, not {}", *options.max_kl);
  }
}

// Where logits were compared, they decide on values that merely differ.
Verdict judge(std::vector<Finding> findings, std::optional<LogitsReport> logits,
              const VerifyOptions& options) {
  if (logits && options.max_kl) logits->max_kl_allowed = *options.max_kl;
  const auto excused = [&](const Finding& finding) {
    if (finding.cause == cause::kSetAside) return true;
    return logits && (finding.cause == cause::kRounded || finding.cause == cause::kChanged);
  };
  const bool same = std::ranges::all_of(findings, excused) &&
                    (!logits || logits->max_kl <= logits->max_kl_allowed);
  return {same, std::move(findings), std::move(logits)};
}

bool can_run(const Source& source) {
  for (size_t parameter = 0; parameter < source.model().parameters().size(); ++parameter) {
    if (!source.flaws(parameter).missing.empty()) return false;
  }
  return true;
}

}  // namespace

Verdict verify_pair(const Source& first, const Source& second, const VerifyOptions& options,
                    const RunOptions& run) {
  if (options.against) fail("--against compares one checkpoint with recorded logits, not two");
  check_gate(options);
  Runner runner(run);
  CheckedReader first_reader(first);
  CheckedReader second_reader(second);
  check_replicas(first_reader, runner);
  check_replicas(second_reader, runner);
  std::vector<Finding> findings =
      diagnose(first_reader, second_reader, Search::kQuick, runner).findings;
  std::optional<LogitsReport> logits;
  // Otherwise a finding says why not, and fails the check.
  if (options.logits && can_run(first) && can_run(second) &&
      first.model().architecture().vocab == second.model().architecture().vocab) {
    const bool same_values = std::ranges::all_of(findings, [](const Finding& finding) {
      return finding.cause == cause::kConfig || finding.cause == cause::kSetAside;
    });
    logits = compare_logits(first_reader, second_reader, same_values, runner);
  }
  return judge(std::move(findings), logits, options);
}

Verdict verify_alone(const Source& source, const VerifyOptions& options, const RunOptions& run) {
  if (options.logits && !options.against) {
    fail("--logits needs a second checkpoint; to compare one with recorded logits, use --against");
  }
  check_gate(options);
  Runner runner(run);
  CheckedReader reader(source);
  std::optional<LogitsReport> logits;
  // First, so that a wrong file does not wait for every weight to be read.
  if (options.against && can_run(source)) {
    logits = compare_with_recorded(reader, *options.against, runner);
  }
  check_replicas(reader, runner);
  return judge(check_health(reader, runner), logits, options);
}

}  // namespace reloom

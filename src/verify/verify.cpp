#include "verify/verify.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <numeric>

#include "base/json.h"
#include "layouts/mtp.h"
#include "models/carried.h"
#include "models/modules/decoder.h"
#include "models/modules/mtp.h"
#include "models/modules/score_head.h"
#include "source/replicas.h"
#include "verify/calibrated_scales.h"
#include "verify/carried.h"
#include "verify/causes.h"
#include "verify/copies.h"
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
    if (finding.cause == cause::kSetAside || finding.cause == cause::kExpertsAlike) return true;
    return logits && (finding.cause == cause::kRounded || finding.cause == cause::kChanged);
  };
  const bool same = std::ranges::all_of(findings, excused) &&
                    (!logits || logits->max_kl <= logits->max_kl_allowed);
  return {same, std::move(findings), std::move(logits)};
}

// No logits excuse these.
Verdict with_calibration(Verdict verdict, std::span<const Finding> findings) {
  verdict.same &= findings.empty();
  verdict.findings.insert(verdict.findings.end(), findings.begin(), findings.end());
  return verdict;
}

bool can_run(const Source& source) {
  for (size_t parameter = 0; parameter < source.model().parameters().size(); ++parameter) {
    if (!source.flaws(parameter).missing.empty()) return false;
  }
  return true;
}

bool has_only(std::span<const Finding> findings, std::initializer_list<std::string_view> causes) {
  return std::ranges::all_of(findings, [&](const Finding& finding) {
    return finding.cause == cause::kSetAside || finding.cause == cause::kExpertsAlike ||
           std::ranges::find(causes, finding.cause) != causes.end();
  });
}

Closeness closeness_of(const Diagnosis& diagnosis) {
  if (has_only(diagnosis.findings, {cause::kConfig})) return Closeness::kSame;
  if (!diagnosis.quantized || !has_only(diagnosis.findings, {cause::kRounded})) {
    return Closeness::kOther;
  }
  return diagnosis.coarse ? Closeness::kCoarselyQuantized : Closeness::kQuantized;
}

std::optional<int64_t> pad_token(const Checkpoint& checkpoint) {
  if (!has_score_head(checkpoint.model().settings())) return std::nullopt;
  return optional_value<int64_t>(text_config(*checkpoint.config), "pad_token_id");
}

int64_t declared_mtp_layers(const Checkpoint& checkpoint) {
  return with_declared_mtp(checkpoint.model().settings(), *checkpoint.config)[kMtpLayers];
}

// A trainer may leave multi-token prediction out, and say so in its config. If nothing was trained,
// a conversion lost it.
void judge_lone_mtp(const Checkpoint& first, const Checkpoint& second,
                    std::vector<Finding>& findings) {
  const auto lone = std::ranges::find(findings, cause::kSetAside, &Finding::cause);
  if (lone == findings.end()) return;
  const bool first_lacks = first.model().layers(Tower::kMtp) == 0;
  if (declared_mtp_layers(first_lacks ? first : second) > 0) {
    lone->detail += ", though the other's config declares it";
  } else if (has_only(findings, {cause::kRounded, cause::kConfig})) {
    lone->detail += ", though the weights are otherwise the same";
  } else {
    return;
  }
  lone->cause = cause::kMissing;
}

// Copies that fill a layer move most tokens, so recorded logits can tell whether they are meant.
void add_copies(CheckedReader& reader, bool has_logits, Runner& runner,
                std::vector<Finding>& findings) {
  const Model& model = reader.source().model();
  std::vector<size_t> all(model.parameters().size());
  std::iota(all.begin(), all.end(), 0);
  for (size_t index = 0; const Copies& copies : find_copies(reader, all, runner)) {
    const Parameter& parameter = model[index++];
    if (!copies.any()) continue;
    const bool left_to_logits = has_logits && copies.period() != 0 && !parameter.is_mtp();
    findings.push_back({parameter.name,
                        std::string(left_to_logits ? cause::kExpertsAlike : cause::kExpertsCopied),
                        copies.describe()});
  }
}

}  // namespace

Verdict verify_pair(const Checkpoint& first, const Checkpoint& second, const VerifyOptions& options,
                    const RunOptions& run) {
  if (options.against) fail("--against compares one checkpoint with recorded logits, not two");
  check_gate(options);
  if (options.logits) {
    for (const Checkpoint* side : {&first, &second}) (void)side->model().family("--logits");
  }
  Runner runner(run);
  const bool carried = are_carried(first, second);
  const std::vector<Finding> calibration = compare_calibration(first, second, runner);
  if (carried) {
    const CarriedComparison comparison(first, second, Search::kQuick, runner);
    return with_calibration(judge(comparison.diagnosis().findings, std::nullopt, options),
                            calibration);
  }
  CheckedReader first_reader(*first.source);
  CheckedReader second_reader(*second.source);
  check_replicas(first_reader, runner);
  check_replicas(second_reader, runner);
  Diagnosis diagnosis = diagnose(first_reader, second_reader, Search::kQuick, runner);
  diagnosis.matches.clear();
  std::optional<LogitsReport> logits;
  // Otherwise a finding says why not, and fails the check.
  if (options.logits && can_run(*first.source) && can_run(*second.source) &&
      have_like_outputs(first.model(), second.model())) {
    logits = compare_logits(first_reader, second_reader, closeness_of(diagnosis), runner);
  }
  judge_lone_mtp(first, second, diagnosis.findings);
  // The logits say nothing of a value head that stands beside the language model's.
  const bool unseen =
      has_language_head(first.model().settings()) &&
      std::ranges::any_of(diagnosis.findings, [](const Finding& finding) {
        return finding.parameter.starts_with("score") && finding.cause != cause::kRounded;
      });
  Verdict verdict = judge(std::move(diagnosis.findings), logits, options);
  verdict.same &= !unseen;
  return with_calibration(std::move(verdict), calibration);
}

Verdict verify_alone(const Checkpoint& checkpoint, const VerifyOptions& options,
                     const RunOptions& run) {
  if (options.logits || options.against) {
    (void)checkpoint.model().family(options.against ? "--against" : "--logits");
  }
  if (options.logits && !options.against) {
    fail("--logits needs a second checkpoint; to compare one with recorded logits, use --against");
  }
  check_gate(options);
  Runner runner(run);
  CheckedReader reader(*checkpoint.source);
  std::optional<LogitsReport> logits;
  // First, so that a wrong file does not wait for every weight to be read.
  if (options.against && can_run(*checkpoint.source)) {
    logits = compare_with_recorded(reader, *options.against, pad_token(checkpoint), runner);
  }
  check_replicas(reader, runner);
  std::vector<Finding> findings = check_health(reader, runner);
  std::ranges::move(check_calibration(checkpoint, runner), std::back_inserter(findings));
  if (checkpoint.model().is_carried()) return judge(std::move(findings), logits, options);
  add_copies(reader, logits.has_value(), runner, findings);
  if (checkpoint.model().settings()[kTextAlone]) {
    findings.push_back(
        {"the towers", std::string(cause::kMissing),
         "the config describes them, but the weights are the language model's alone"});
  }
  const int64_t held = checkpoint.model().layers(Tower::kMtp);
  if (const int64_t declared = declared_mtp_layers(checkpoint); declared > held) {
    findings.push_back({std::string(kMtpRule), std::string(cause::kMissing),
                        fmt::format("{} is {}, but the weights have {}; "
                                    "converting it corrects the config",
                                    mtp_count_key(checkpoint.model().settings()), declared, held)});
  }
  return judge(std::move(findings), logits, options);
}

}  // namespace reloom

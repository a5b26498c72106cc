#include "verify/repair.h"

#include "base/text.h"
#include "checkpoint/arrangement.h"
#include "checkpoint/destination.h"
#include "checkpoint/folder.h"
#include "checkpoint/save.h"
#include "layouts/megatron/layout.h"
#include "plan/replicas.h"
#include "verify/causes.h"
#include "verify/diagnose.h"
#include "verify/mended_source.h"

namespace reloom {
namespace {

void keep_layout(const Checkpoint& checkpoint, Target& target) {
  target.layout = checkpoint.layout;
  if (!checkpoint.layer_keys) return;
  if (is_present(checkpoint.path / kRunConfigFile)) target.layout = "megatron-bridge";
  if (target.layer_keys.empty() && checkpoint.layer_keys != LayerKeys::kSingleton) {
    target.layer_keys = name_of(*checkpoint.layer_keys);
  }
}

std::string describe(const Finding& finding) {
  return fmt::format("{}: {} ({})", finding.parameter, finding.cause, finding.detail);
}

void refuse_unless_certain(const Model& model, const Diagnosis& diagnosis) {
  std::vector<std::string> lost;
  for (const Finding& finding : diagnosis.findings) {
    if (finding.cause == cause::kMissing || finding.cause == cause::kNonFinite ||
        (finding.cause == cause::kConfig && !diagnosis.alike)) {
      lost.push_back(describe(finding));
    }
  }
  if (!lost.empty()) {
    fail("nothing was written, since no rearranging mends this: {}", list_some(lost));
  }
  std::vector<std::string> doubts;
  for (const std::optional<ParameterMatch>& found : diagnosis.matches) {
    if (!found) continue;
    const auto unsure = std::ranges::find_if(
        found->experts, [](const Match& match) { return !match.doubt.empty(); });
    if (unsure == found->experts.end()) continue;
    const Role& role = model[found->parameter].role;
    doubts.push_back(fmt::format(
        "{}{} ({})", role.name(),
        role.per_expert() ? fmt::format(", expert {}", unsure - found->experts.begin()) : "",
        unsure->doubt));
  }
  if (!doubts.empty()) {
    fail(
        "nothing was written, since the evidence is ambiguous for {}. Check that the base is the "
        "model that this one was trained from",
        list_some(doubts));
  }
}

}  // namespace

RepairReport repair_checkpoint(const Checkpoint& broken, const Checkpoint& base,
                               const fs::path& destination, Target target,
                               const SaveOptions& options, const RunOptions& run) {
  base.source->require_flawless();
  if (target.layout.empty()) keep_layout(broken, target);
  Checkpoint mended = broken;
  mended.inputs.insert(mended.inputs.end(), base.inputs.begin(), base.inputs.end());
  // Now, so that a wrong argument does not wait for the diagnosis.
  (void)Arrangement(broken, target);
  (void)Destination(destination, options.overwrite, mended.inputs);

  Runner runner(run);
  CheckedReader broken_reader(*broken.source);
  CheckedReader base_reader(*base.source);
  check_replicas(broken_reader, runner);
  // It reads every value, so all CRCs have passed before any is written.
  const Diagnosis diagnosis = diagnose(broken_reader, base_reader, Search::kThorough, runner);
  refuse_unless_certain(broken.model(), diagnosis);
  mended.source = mended_source(broken_reader, diagnosis.matches);

  RepairReport report{save_checkpoint(mended, destination, target, options, run), {}};
  std::vector<std::string> kept;
  for (const Finding& finding : diagnosis.findings) {
    if (finding.cause == cause::kScaled || finding.cause == cause::kConfig) {
      kept.push_back(describe(finding));
    } else if (finding.cause != cause::kChanged && finding.cause != cause::kRounded) {
      report.repaired.push_back(finding);
    }
  }
  if (!kept.empty()) {
    report.saved.notes.push_back(
        "warning: these differences from the base are not faults of arrangement, and were kept: " +
        list_some(kept));
  }
  return report;
}

}  // namespace reloom

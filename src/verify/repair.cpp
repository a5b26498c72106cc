#include "verify/repair.h"

#include <variant>

#include "base/text.h"
#include "checkpoint/folder.h"
#include "layouts/megatron/layout.h"
#include "publish/destination.h"
#include "save/arrangement.h"
#include "save/save.h"
#include "source/replicas.h"
#include "verify/carried.h"
#include "verify/carried_views.h"
#include "verify/causes.h"
#include "verify/diagnose.h"
#include "verify/likeness.h"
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

// Some faults leave a model working, as long as a second parameter shares them: the router's rows
// move with the experts, and the q and k norms with the rotary order. Undoing half would break it.
std::vector<std::string> doubts_about_partners(const Model& model, const Diagnosis& diagnosis) {
  const auto match_of = [&](int layer, std::string_view name) -> const ParameterMatch* {
    const std::optional<size_t> index = model.find(layer, name);
    if (!index) return nullptr;
    const std::optional<ParameterMatch>& found = diagnosis.matches[*index];
    return found ? &*found : nullptr;
  };
  std::vector<std::string> doubts;
  for (int layer = 0; layer < model.all_layers(); ++layer) {
    const ParameterMatch* experts = match_of(layer, "experts.down");
    const ParameterMatch* router = match_of(layer, "router");
    const auto moved = [&](int64_t row) {
      return experts->experts[static_cast<size_t>(row)].expert != row;
    };
    if (experts != nullptr && router != nullptr &&
        std::ranges::any_of(router->unsure_rows, moved)) {
      doubts.push_back(model[router->parameter].name +
                       " (experts moved, and their rows here do not show whether they did too)");
    }
    for (const auto& [weight, norm] :
         {std::pair{"attention.q", "attention.q_norm"}, {"attention.k", "attention.k_norm"}}) {
      const ParameterMatch* rows = match_of(layer, weight);
      const ParameterMatch* scale = match_of(layer, norm);
      if (rows != nullptr && scale != nullptr && rows->experts[0].misreading != 0 &&
          scale->experts[0].correlation < kLeastCorrelation) {
        doubts.push_back(model[scale->parameter].name +
                         " (its projection has a fault, and it fits the base in no known order)");
      }
    }
  }
  return doubts;
}

// Those too short or too flat to be called unrelated. Training can change such a vector beyond
// recognition, so they do not stop a repair.
std::vector<std::string> unrecognised_vectors(const Model& model, const Diagnosis& diagnosis) {
  std::vector<std::string> names;
  for (const std::optional<ParameterMatch>& found : diagnosis.matches) {
    const auto unlike = [](const Match& match) {
      return match.correlation < kLeastCorrelation && !match.scale;
    };
    if (found && std::ranges::any_of(found->experts, unlike))
      names.push_back(model[found->parameter].name);
  }
  return names;
}

void refuse_any(std::span<const Finding> findings, std::initializer_list<std::string_view> causes) {
  std::vector<std::string> lost;
  for (const Finding& finding : findings) {
    if (std::ranges::find(causes, finding.cause) != causes.end()) lost.push_back(describe(finding));
  }
  if (!lost.empty()) {
    fail("nothing was written, since no rearranging mends this: {}", list_some(lost));
  }
}

void refuse_unless_certain(const Model& model, const Diagnosis& diagnosis,
                           std::vector<std::string> doubts) {
  refuse_any(diagnosis.findings, {cause::kMissing, cause::kBadScale, cause::kScaleLost,
                                  cause::kScaleInverted, cause::kNonFinite, cause::kAllZero});
  // Beside unrelated values, the base is more likely to be the wrong one, which is said below.
  if (std::ranges::count(diagnosis.findings, cause::kUnrelated, &Finding::cause) == 0) {
    refuse_any(diagnosis.findings, {cause::kOutOfRange});
  }
  if (!diagnosis.alike) refuse_any(diagnosis.findings, {cause::kConfig});
  for (const std::optional<ParameterMatch>& found : diagnosis.matches) {
    if (!found) continue;
    const auto unsure = std::ranges::find_if(
        found->experts, [](const Match& match) { return !match.doubt.empty(); });
    if (unsure == found->experts.end()) continue;
    const Parameter& parameter = model[found->parameter];
    doubts.push_back(fmt::format(
        "{}{} ({})", parameter.name,
        parameter.per_expert ? fmt::format(", expert {}", unsure - found->experts.begin()) : "",
        unsure->doubt));
  }
  if (!doubts.empty()) {
    fail(
        "nothing was written, since the evidence is ambiguous for {}. Check that the base is the "
        "model that this one was trained from",
        list_some(doubts));
  }
  refuse_any(diagnosis.findings, {cause::kUnrelated, cause::kExpertsCopied});
}

bool moves_values(const ParameterMatch& found) {
  for (int64_t expert = 0; const Match& match : found.experts) {
    if (match.misreading != 0 || match.shift != 0 || match.expert != expert++) return true;
  }
  return false;
}

// A sample chose each arrangement. This holds every value that it moves against the base.
void check_mended(const Source& mended, CheckedReader& base, const Diagnosis& diagnosis,
                  Runner& runner) {
  const Model& model = mended.model();
  std::vector<ParameterPair> pairs;
  for (const std::optional<ParameterMatch>& found : diagnosis.matches) {
    if (!found) continue;
    const Parameter& parameter = model[found->parameter];
    // A router's rows were each looked for already.
    const bool is_correction = parameter.bias && parameter.keep_f32;
    if (moves_values(*found) && (parameter.use != Use::kRouter || is_correction)) {
      pairs.push_back({found->parameter, base.source().model().index(parameter.name)});
    }
  }
  const auto is_scaled = [&](const ParameterPair& pair, int64_t expert) {
    const std::optional<ParameterMatch>& found = diagnosis.matches[pair.first];
    return found && found->experts[static_cast<size_t>(expert)].scale;
  };
  CheckedReader reader(mended);
  const std::vector<Difference> differences = compare_values(reader, base, pairs, runner);
  for (const auto& findings : find_unlike(reader, base, pairs, differences, is_scaled, runner)) {
    refuse_any(findings, {cause::kUnrelated, cause::kOutOfRange});
  }
}

RepairReport report_of(SaveReport saved, const Diagnosis& diagnosis,
                       std::span<const std::string> unrecognised) {
  RepairReport report{std::move(saved), {}};
  std::vector<std::string> kept;
  for (const Finding& finding : diagnosis.findings) {
    if (finding.cause == cause::kScaled || finding.cause == cause::kConfig ||
        finding.cause == cause::kSetAside || finding.cause == cause::kExpertsAlike ||
        finding.cause == cause::kScalesUnshared) {
      kept.push_back(describe(finding));
    } else if (finding.cause != cause::kChanged && finding.cause != cause::kRounded) {
      report.repaired.push_back(finding);
    }
  }
  if (!kept.empty()) {
    report.saved.notes.push_back(
        "warning: these findings are not faults of arrangement, and were kept: " + list_some(kept));
  }
  if (!unrecognised.empty()) {
    report.saved.notes.push_back(
        "warning: these vectors bear little likeness to the base's, so a fault in them would go "
        "unseen; they were kept: " +
        list_some(unrecognised));
  }
  return report;
}

// Whether some values could only be stored as they were by rounding them again. That costs square
// blocks of FP8 little or nothing.
bool has_broken_blocks(const Source& mended, const Source& broken) {
  for (size_t index = 0; index < mended.model().parameters().size(); ++index) {
    const CodecPtr& codec = mended.storage(index).origin.codec;
    if (!codec || codec->name == "fp8-block") continue;
    for (int64_t expert = 0; expert < mended.model()[index].size[kExpert]; ++expert) {
      if (mended.fragments(index, expert).front().coded == nullptr &&
          broken.fragments(index, expert).front().coded != nullptr) {
        return true;
      }
    }
  }
  return false;
}

using Save = std::function<SaveReport(std::shared_ptr<const Source>)>;

// Faults in cells hide any others, so a diagnosis that has some ends a try.
using Attempt = std::variant<RepairReport, std::vector<Miscoding>>;

Attempt repair_family(const Checkpoint& broken, const Checkpoint& base, const Save& save,
                      Runner& runner) {
  CheckedReader broken_reader(*broken.source);
  CheckedReader base_reader(*base.source);
  check_replicas(broken_reader, runner);
  // It reads every value, so all CRCs have passed before any is written.
  const Diagnosis diagnosis = diagnose(broken_reader, base_reader, Search::kThorough, runner);
  if (!diagnosis.miscodings.empty()) return diagnosis.miscodings;
  refuse_unless_certain(broken.model(), diagnosis,
                        doubts_about_partners(broken.model(), diagnosis));
  const std::shared_ptr<const Source> mended = mended_source(broken_reader, diagnosis.matches);
  check_mended(*mended, base_reader, diagnosis, runner);
  return report_of(save(mended), diagnosis, unrecognised_vectors(broken.model(), diagnosis));
}

Attempt repair_carried(const Checkpoint& broken, const Checkpoint& base, const Save& save,
                       Runner& runner) {
  CarriedComparison comparison(broken, base, Search::kThorough, runner);
  const Model& viewed = comparison.view(0).source().model();
  Diagnosis diagnosis = comparison.diagnosis();
  if (!diagnosis.miscodings.empty()) return diagnosis.miscodings;
  std::vector<size_t> moved;
  for (const std::optional<ParameterMatch>& found : diagnosis.matches) {
    if (!found) continue;
    if (moves_values(*found)) moved.push_back(found->parameter);
    // A bias, or a norm that is centred on zero, may have been trained from there.
    if (viewed[found->parameter].is_matrix() || !found->experts[0].base_is_zero) continue;
    std::erase_if(diagnosis.findings, [&](const Finding& finding) {
      return finding.cause == cause::kAllZero && finding.parameter == viewed[found->parameter].name;
    });
  }
  refuse_unless_certain(viewed, diagnosis, comparison.doubts());
  const std::shared_ptr<const Source> mended = mended_source(comparison.view(0), diagnosis.matches);
  check_mended(*mended, comparison.view(1), diagnosis, runner);
  std::vector<std::string> unrecognised = unrecognised_vectors(viewed, diagnosis);
  for (std::string& name : comparison.changed_opaque()) unrecognised.push_back(std::move(name));
  CheckedReader reader(*mended);
  return report_of(save(with_values_of(comparison.turned(), reader, moved)), diagnosis,
                   unrecognised);
}

[[noreturn]] void refuse_miscodings(std::span<const Miscoding> miscodings, std::string_view why) {
  std::vector<std::string> faults;
  for (const Miscoding& miscoding : miscodings) faults.push_back(describe(miscoding.finding));
  fail("nothing was written, since {}: {}", why, list_some(faults));
}

std::map<std::string, Undo> undos_of(std::span<const Miscoding> miscodings) {
  std::map<std::string, Undo> undos;
  for (const Miscoding& miscoding : miscodings) {
    if (miscoding.side != 0) refuse_miscodings({&miscoding, 1}, "the fault is the base's");
    if (miscoding.undos.empty()) {
      refuse_miscodings({&miscoding, 1}, "only the base could give what was lost");
    }
    undos.insert(miscoding.undos.begin(), miscoding.undos.end());
  }
  return undos;
}

}  // namespace

RepairReport repair_checkpoint(const Checkpoint& broken, const Checkpoint& base,
                               const fs::path& destination, Target target,
                               const SaveOptions& options, const RunOptions& run) {
  base.source->require_flawless();
  const bool carried = are_carried(broken, base);
  if (target.layout.empty()) keep_layout(broken, target);
  Checkpoint mended = broken;
  mended.inputs.insert(mended.inputs.end(), base.inputs.begin(), base.inputs.end());
  // Now, so that a wrong argument does not wait for the diagnosis.
  (void)Arrangement(broken, target);
  (void)Destination(destination, options.overwrite, mended.inputs);

  Runner runner(run);
  const Save save = [&](std::shared_ptr<const Source> source) {
    mended.source = std::move(source);
    const bool decodes = target.quant.empty() && target.dtype == "keep" && !target.like &&
                         has_broken_blocks(*mended.source, *broken.source);
    if (decodes) target.quant = "none";
    SaveReport report = save_checkpoint(mended, destination, target, options, run);
    if (decodes) {
      report.notes.emplace_back(
          "the output is not quantized, since the repair moves values out of their blocks; "
          "--quant keep rounds them a second time");
    }
    return report;
  };
  const auto attempt = carried ? repair_carried : repair_family;
  Attempt first = attempt(broken, base, save, runner);
  const auto* miscodings = std::get_if<std::vector<Miscoding>>(&first);
  if (miscodings == nullptr) return std::get<RepairReport>(std::move(first));

  Checkpoint recoded = broken;
  recoded.source = with_cells_undone(*broken.source, undos_of(*miscodings));
  if (const auto harm =
          find_harm(*miscodings, *broken.source, *recoded.source, *base.source, runner)) {
    refuse_miscodings(*miscodings,
                      fmt::format("only a part has the fault, and undoing it spoils {}", *harm));
  }
  Attempt second = attempt(recoded, base, save, runner);
  if (const auto* left = std::get_if<std::vector<Miscoding>>(&second)) {
    refuse_miscodings(*left, "undoing one fault in a tensor's cells leaves another");
  }
  RepairReport report = std::get<RepairReport>(std::move(second));
  for (const Miscoding& miscoding : *miscodings) report.repaired.push_back(miscoding.finding);
  return report;
}

}  // namespace reloom

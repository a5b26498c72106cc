#include "save/save.h"

#include "adapters/survival.h"
#include "checkpoint/companions.h"
#include "publish/destination.h"
#include "publish/overwriting.h"
#include "publish/recipe.h"
#include "save/like.h"
#include "save/writing.h"

namespace reloom {
namespace {

void check_options(const SaveOptions& options, bool resumable, SaveStep step) {
  if (options.max_shard_size < 1) fail("the largest shard size must be above 0");
  if (const auto& part = options.part; part && (part->index < 0 || part->index >= part->count)) {
    fail("there is no part {}/{}; they count from 0 to one less than their number", part->index,
         part->count);
  }
  if (!resumable && (options.resume || options.part || step != SaveStep::kAll)) {
    fail("only a conversion from files can be resumed or split into parts");
  }
}

void try_destination(const SaveJob& job) {
  const Destination destination(job.report.path, job.options.overwrite, job.inputs, &job.plan);
  try {
    destination.check_space(job.report.bytes);
  } catch (const Error& error) {
    job.report.notes.push_back(fmt::format("warning: {}", error.what()));
  }
}

// What the update that is being quantized is measured from, if anything.
const Source* choose_base(const Checkpoint& checkpoint, const Arrangement& arrangement,
                          const Checkpoint* base) {
  // Like a release, that is the release's own blocks.
  if (base == nullptr)
    return arrangement.likeness() != nullptr ? nullptr : checkpoint.unmerged.get();
  if (std::ranges::none_of(arrangement.tensors(), &OutputTensor::encodes)) {
    fail("--base measures what quantizing loses, but nothing is being quantized; {}",
         arrangement.likeness() != nullptr ? "leave it out" : "give --quant");
  }
  base->source->require_flawless();
  const std::vector<Parameter>& theirs = base->model().parameters();
  for (const OutputTensor& tensor : arrangement.tensors()) {
    if (!tensor.encodes) continue;
    for (const Piece& piece : tensor.stored->pieces) {
      const Parameter& ours = checkpoint.model()[piece.parameter];
      if (base->model().find(ours.name) != piece.parameter ||
          theirs[piece.parameter].size != ours.size) {
        fail(
            "the base {} has other parameters or sizes than the model, from {} on; give the model "
            "that it was trained from",
            base->path.string(), ours.name);
      }
    }
  }
  return base->source.get();
}

}  // namespace

SaveReport describe_output(const Checkpoint& checkpoint, const Arrangement& arrangement,
                           const FolderPlan& plan, const fs::path& overwritten) {
  SaveReport report;
  report.files = std::ssize(plan.weights) + std::ssize(plan.small_files) + std::ssize(plan.copies);
  report.tensors = std::ssize(arrangement.tensors());
  for (const PlannedFile& file : plan.weights) report.bytes += file.size();
  for (const auto& [name, content] : plan.small_files) report.bytes += std::ssize(content);
  for (const auto& [name, blob] : plan.copies) report.bytes += blob->size();

  report.notes = arrangement.notes();
  for (const std::string& phrase : checkpoint.left_behind) {
    report.notes.push_back("left behind: " + phrase);
  }
  const bool lacks_tokenizer = !has_tokenizer(checkpoint.companions);
  if (lacks_tokenizer && !overwritten.empty() && holds_tokenizer(overwritten)) {
    report.notes.push_back(fmt::format("keeping the tokenizer in {}", overwritten.string()));
  } else if (lacks_tokenizer && !checkpoint.path.empty()) {
    report.notes.emplace_back(
        "warning: the source has no tokenizer, so the output has none; to add it, give the "
        "model's Hugging Face folder with --config");
  }
  if (arrangement.form() == Arrangement::Form::kMegatron) {
    const Model& model = checkpoint.model();
    report.megatron_args = megatron_flags(model, arrangement.launch());
    for (std::string& note : megatron_launch_notes(model, arrangement.launch())) {
      report.notes.push_back(std::move(note));
    }
  }
  return report;
}

SaveReport save_checkpoint(const Checkpoint& opened, const fs::path& path, const Target& target,
                           const SaveOptions& options, const RunOptions& run,
                           const Checkpoint* base, SaveStep step, const Checkpoint* release) {
  opened.source->require_flawless();
  Runner runner(run);
  const bool resumable = has_recipe(opened) && (base == nullptr || has_recipe(*base)) &&
                         (release == nullptr || has_recipe(*release));
  check_options(options, resumable, step);
  if (target.layout == "peft") fail("peft is a layout for adapters, and this is a whole model");
  const Checkpoint checkpoint = release != nullptr ? completed_from(*release, opened) : opened;
  const Arrangement arrangement(checkpoint, target, release);
  if (arrangement.form() == Arrangement::Form::kEngine ||
      arrangement.form() == Arrangement::Form::kModule) {
    fail("{} is a layout for tensors in memory; to serve from disk, save as hf", target.layout);
  }
  const Source* start = choose_base(checkpoint, arrangement, base);
  std::vector<fs::path> inputs = checkpoint.inputs;
  for (const Checkpoint* other : {base, release}) {
    if (other != nullptr) inputs.insert(inputs.end(), other->inputs.begin(), other->inputs.end());
  }
  runner.poll();
  const bool megatron = arrangement.form() == Arrangement::Form::kMegatron;
  const FolderPlan plan =
      megatron ? plan_megatron_folder(checkpoint, arrangement, options.max_shard_size)
               : plan_safetensors_folder(checkpoint, arrangement, options.max_shard_size);
  SaveReport report = describe_output(checkpoint, arrangement, plan, options.overwrite ? path : "");
  report.path = path;
  if (release != nullptr) {
    report.notes.insert(report.notes.begin(), checkpoint.notes.begin(), checkpoint.notes.end());
  }
  // A coordinator has checked this for its helpers.
  if (step != SaveStep::kHelp) {
    if (auto note = check_survival(checkpoint, target, arrangement.tensors(), runner)) {
      report.notes.push_back(std::move(*note));
    }
  }
  runner.poll();
  const SaveJob job{*checkpoint.source, start, plan, std::move(inputs), options, runner, report};
  if (options.dry_run) {
    try_destination(job);
    // So that it costs and checks what a real run's planning does.
    plan_tasks(plan.weights, {0, std::ssize(plan.weights)},
               BandLimits(runner.memory(), report.bytes));
  } else if (resumable) {
    write_resumably(job, write_recipe(checkpoint, base, release, target, options, plan), step);
  } else {
    write_once(job);
  }
  return report;
}

}  // namespace reloom

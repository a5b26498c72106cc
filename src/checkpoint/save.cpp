#include "checkpoint/save.h"

#include "checkpoint/companions.h"
#include "checkpoint/folder_plan.h"
#include "checkpoint/quantizing.h"
#include "checkpoint/staging.h"
#include "plan/executor.h"
#include "plan/replicas.h"

namespace reloom {
namespace {

void copy_blob(const Blob& blob, const fs::path& path, bool flush) {
  File file = File::create(path);
  for (int64_t offset = 0; offset < blob.size(); offset += kMiB) {
    const std::string bytes = blob.read_string(offset, std::min(kMiB, blob.size() - offset));
    file.write(offset, std::as_bytes(std::span(bytes)));
  }
  if (flush) file.flush();
  file.close();
}

// What the update that is being quantized is measured from, if anything.
const Source* choose_base(const Checkpoint& checkpoint, const Arrangement& arrangement,
                          const Checkpoint* base) {
  if (base == nullptr) return checkpoint.unmerged.get();
  if (std::ranges::none_of(arrangement.tensors(), &OutputTensor::encodes)) {
    fail("--base measures what quantizing loses, but nothing is being quantized; give --quant");
  }
  base->source->require_flawless();
  const std::vector<Parameter>& theirs = base->model().parameters();
  for (const OutputTensor& tensor : arrangement.tensors()) {
    if (!tensor.encodes) continue;
    for (const Piece& piece : tensor.stored->pieces) {
      const Parameter& ours = checkpoint.model()[piece.parameter];
      if (base->model().find(ours.role) != piece.parameter ||
          theirs[piece.parameter].size != ours.size) {
        fail(
            "the base {} has other parameters or sizes than the model, from {} on; give the model "
            "that it was trained from",
            base->path.string(), ours.role.name());
      }
    }
  }
  return base->source.get();
}

}  // namespace

SaveReport describe_output(const Checkpoint& checkpoint, const Arrangement& arrangement,
                           const FolderPlan& plan) {
  SaveReport report;
  report.files = std::ssize(plan.weights) + std::ssize(plan.small_files) + std::ssize(plan.copies);
  report.tensors = std::ssize(arrangement.tensors());
  for (const PlannedFile& file : plan.weights) report.bytes += file.size();
  for (const auto& [name, content] : plan.small_files) report.bytes += std::ssize(content);
  for (const auto& [name, blob] : plan.copies) report.bytes += blob->size();

  report.notes = arrangement.notes();
  if (!checkpoint.path.empty() && !has_tokenizer(checkpoint.companions)) {
    report.notes.emplace_back(
        "warning: the source has no tokenizer, so the output has none; to add it, give the "
        "model's Hugging Face folder with --config");
  }
  if (arrangement.form() == Arrangement::Form::kMegatron) {
    const Architecture& architecture = checkpoint.model().architecture();
    report.megatron_args = megatron_flags(architecture, arrangement.launch());
    for (std::string& note : megatron_launch_notes(architecture, arrangement.launch())) {
      report.notes.push_back(std::move(note));
    }
  }
  return report;
}

void write_small_files(const FolderPlan& plan, Staging& staging, bool flush) {
  for (const auto& [name, blob] : plan.copies) {
    staging.make_folders_for(name);
    copy_blob(*blob, staging.path() / name, flush);
  }
  for (const auto& [name, content] : plan.small_files) {
    staging.make_folders_for(name);
    write_file(staging.path() / name, content, flush);
  }
}

SaveReport save_checkpoint(const Checkpoint& checkpoint, const fs::path& path, const Target& target,
                           const SaveOptions& options, const RunOptions& run,
                           const Checkpoint* base) {
  checkpoint.source->require_flawless();
  Runner runner(run);
  if (options.max_shard_size < 1) fail("the largest shard size must be above 0");
  const Arrangement arrangement(checkpoint, target);
  if (arrangement.form() == Arrangement::Form::kEngine ||
      arrangement.form() == Arrangement::Form::kModule) {
    fail("{} is a layout for tensors in memory; to serve from disk, save as hf", target.layout);
  }
  const Source* start = choose_base(checkpoint, arrangement, base);
  std::vector<fs::path> inputs = checkpoint.inputs;
  if (base != nullptr) inputs.insert(inputs.end(), base->inputs.begin(), base->inputs.end());
  const Destination destination(path, options.overwrite, inputs);
  const bool megatron = arrangement.form() == Arrangement::Form::kMegatron;
  const FolderPlan plan =
      megatron ? plan_megatron_folder(checkpoint, arrangement, options.max_shard_size)
               : plan_safetensors_folder(checkpoint, arrangement, options.max_shard_size);
  SaveReport report = describe_output(checkpoint, arrangement, plan);
  report.path = path;
  try {
    destination.check_space(report.bytes);
  } catch (const Error& error) {
    if (!options.dry_run) throw;
    report.notes.push_back(fmt::format("warning: {}", error.what()));
  }
  const std::vector<Task> tasks =
      plan_tasks(plan.weights, BandLimits(runner.memory(), report.bytes));
  if (options.dry_run) return report;

  CheckedReader reader(*checkpoint.source);
  check_replicas(reader, runner);
  Staging staging(destination, options.fsync);
  for (const PlannedFile& file : plan.weights) staging.make_folders_for(file.path);
  const auto base_reader = start == nullptr ? nullptr : std::make_unique<CheckedReader>(*start);
  const Losses losses = write_planned_files(reader, plan.weights, tasks, staging.path(),
                                            options.fsync, runner, base_reader.get());
  if (base_reader) base_reader->settle();
  report.quantization = losses.report();
  for (std::string& note : quantization_notes(report.quantization))
    report.notes.push_back(std::move(note));
  write_small_files(plan, staging, options.fsync);
  runner.poll();
  staging.publish();
  return report;
}

}  // namespace reloom

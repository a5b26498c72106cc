#include "cli/subcommand.h"

#include "cli/output.h"
#include "cli/progress.h"
#include "cli/signals.h"

namespace reloom::cli {

void Common::declare(const Arguments& arguments) {
  arguments.option(
      "--config", "PATH", [this](const std::string& text) { open.config = text; },
      "Hugging Face folder, hub id or JSON file for a checkpoint with no config, or an adapter's "
      "base");
  arguments.option("--prefer", "SIDE", store_text(open.prefer),
                   "config or checkpoint: which wins where their settings disagree");
  arguments.flag("--carry", open.carry,
                 "Take each tensor under its own name, even if the model's family is known");
  arguments.option(
      "--threads", "N",
      [this](const std::string& text) { resources.threads = parse_positive(text); },
      "Default: every core");
  arguments.option("--max-memory", "SIZE", store_size(resources.max_memory),
                   "For working buffers. Default: 192MiB");
  arguments.flag("--quiet", quiet, "Print no notes or progress");
}

void Overlays::declare_patches(const Arguments& arguments, const std::string& option,
                               const std::string& whose) {
  arguments.repeated(
      option, "PATCH", patches,
      "A file from 'reloom diff', to apply to " + whose + ". Repeatable, oldest first");
}

void Overlays::declare(const Arguments& arguments, const std::string& whose) {
  declare_patches(arguments, "--patch", whose);
  arguments.option(
      "--lora", "ADAPTER", [this](const std::string& text) { lora = text; },
      "A PEFT adapter's folder or hub id, to merge into " + whose);
}

Common Common::with(const Overlays& overlays) const {
  Common common = *this;
  common.open.lora = overlays.lora;
  common.open.patches.assign(overlays.patches.begin(), overlays.patches.end());
  return common;
}

void Common::print_notes(std::span<const std::string> notes) const {
  if (quiet) return;
  for (const std::string& note : notes) {
    print_message(note.starts_with("warning: ") ? "" : "note: ", note);
  }
}

void Common::run(const std::function<void(const RunOptions&)>& call) const {
  const StopRequests stop_requests;
  ProgressBar bar;
  RunOptions options = resources;
  options.should_stop = StopRequests::received;
  if (!quiet && ProgressBar::possible()) {
    options.on_progress = [&](std::int64_t done, std::int64_t total) { bar.update(done, total); };
  }
  call(options);
}

}  // namespace reloom::cli

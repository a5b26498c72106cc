#include "cli/saving.h"

#include <fmt/core.h>

#include <chrono>
#include <climits>

#include "base/error.h"
#include "base/text.h"
#include "cli/output.h"
#include "codecs/registry.h"

namespace reloom::cli {
namespace {

Part parse_part(std::string_view text) {
  const size_t slash = text.find('/');
  const auto index = parse_count(text.substr(0, slash));
  const auto count = parse_count(slash == std::string_view::npos ? "" : text.substr(slash + 1));
  if (!index || !count || *index >= *count || *count > INT_MAX) {
    fail("'{}' is not a part; write I/N with I from 0 to N - 1, such as 0/8", text);
  }
  return {static_cast<int>(*index), static_cast<int>(*count)};
}

}  // namespace

void declare_form(const Arguments& arguments, Target& target) {
  arguments.option("--dtype", "TYPE", store_text(target.dtype),
                   "keep, bf16, f16 or f32. Default: keep");
  arguments.option("--quant", "FORM", store_text(target.quant),
                   fmt::format("keep, none, {}, with any options after a colon. Default: keep, "
                               "unless --dtype is given or "
                               "--lora changes quantized weights",
                               join(encoder_names(), ", ")));
  arguments.repeated("--quant-only", "PATTERN", target.quant_only,
                     "Quantize only the modules that match, such as '*.experts.*'. Repeatable");
  arguments.repeated("--quant-except", "PATTERN", target.quant_except,
                     "Leave the modules that match unquantized. Repeatable");
  arguments.option("--layer-keys", "KEYS", store_text(target.layer_keys),
                   "stacked, per-layer or undoubled, for Megatron. Default: the layout's own");
}

void Saving::declare(const Arguments& arguments) {
  arguments.option("--max-shard-size", "SIZE", store_size(options_.max_shard_size),
                   "Size of each file. Default: 5GB");
  arguments.flag("--dry-run", options_.dry_run, "Check and plan, but write nothing");
  arguments.flag("--overwrite", options_.overwrite,
                 "Replace a checkpoint at DST, once the new one is complete");
  arguments.flag("--no-fsync", no_fsync_, "Do not wait for the output to reach the disk");
}

void Saving::declare_sharing(const Arguments& arguments) {
  arguments.flag("--resume", options_.resume, "Go on from where an interrupted run stopped");
  arguments.option(
      "--part", "I/N", [this](const std::string& text) { options_.part = parse_part(text); },
      "Write share I of N, from 0. The last to finish publishes DST");
}

void Saving::run(const Common& common, const Write& write) const {
  SaveOptions options = options_;
  options.fsync = !no_fsync_;
  SaveReport report;
  const auto start = std::chrono::steady_clock::now();
  common.run([&](const RunOptions& run) { report = write(options, run); });
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;

  common.print_notes(report.notes);
  if (const auto& part = options.part; part && !options.dry_run && !report.published) {
    return print_line(
        fmt::format("Wrote part {}/{} in {:.1f} s; {} appears when the last part finishes",
                    part->index, part->count, elapsed.count(), report.path.string()));
  }
  const std::string summary =
      fmt::format("{}: {}, {}, {}", report.path.string(), count_of(report.tensors, "tensor"),
                  count_of(report.files, "file"), format_size(report.bytes));
  print_line(options.dry_run ? "Would write " + summary
                             : fmt::format("Wrote {} in {:.1f} s", summary, elapsed.count()));
  if (!report.megatron_args.empty()) {
    print_line("Launch flags that match:");
    print_line("  " + shell_words(report.megatron_args));
  }
}

}  // namespace reloom::cli

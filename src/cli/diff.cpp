#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <memory>

#include "base/text.h"
#include "cli/comparing.h"
#include "cli/output.h"
#include "cli/subcommand.h"
#include "reloom/patch.h"

namespace reloom::cli {
namespace {

struct DiffRequest {
  std::string before;
  std::string after;
  std::string patch;
  std::string like;
  Overlays overlays;
  DiffOptions options;
  bool no_fsync = false;
};

int run_diff(const DiffRequest& request, Common common) {
  if (!request.like.empty()) common.open.like = request.like;
  const Weights before = open_side(request.before, common.with(request.overlays), false);
  const Weights after = open_side(request.after, common, false);
  DiffOptions options = request.options;
  options.fsync = !request.no_fsync;
  if (!request.like.empty()) {
    options.like = std::make_shared<Weights>(Weights::open(
        request.like, {.download = common.open.download, .carry = common.open.carry}));
  }
  PatchReport report;
  const auto start = std::chrono::steady_clock::now();
  common.run(
      [&](const RunOptions& run) { report = diff(before, after, request.patch, options, run); });
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;

  common.print_notes(report.notes);
  const double share = static_cast<double>(report.changed) /
                       static_cast<double>(std::max<std::int64_t>(report.values, 1));
  print_line(fmt::format("{} {}: {} of {} changed ({:.3g}%), {} in {:.1f} s",
                         options.dry_run ? "Would write" : "Wrote", report.path.string(),
                         with_commas(report.changed), count_of(report.values, "value"), 100 * share,
                         format_size(report.bytes), elapsed.count()));
  if (!report.before.empty()) print_line(fmt::format("From {} to {}", report.before, report.after));
  return kDone;
}

}  // namespace

Action declare_diff(const Arguments& arguments) {
  const auto request = std::make_shared<DiffRequest>();
  DiffOptions& options = request->options;
  arguments.required("OLD", "PATH", request->before, "A checkpoint or a hub id");
  arguments.required("NEW", "PATH", request->after, "A later one of that model, in any layout");
  arguments.required("PATCH", "FILE", request->patch, "The file to write");
  arguments.option("--form", "FORM", store_text(options.form),
                   "reloom, for --patch, or vLLM's sparse_disk. Default: reloom");
  arguments.option("--like", "SERVED", store_text(request->like),
                   "For sparse_disk: the checkpoint that the server started from. Default: OLD");
  request->overlays.declare_patches(arguments, "--patch", "OLD");
  arguments.flag("--dry-run", options.dry_run, "Compare and report, but write nothing");
  arguments.flag("--overwrite", options.overwrite,
                 "Replace a patch at PATCH, once the new one is complete");
  arguments.flag("--no-fsync", request->no_fsync, "Do not wait for the output to reach the disk");
  return [request](const Common& common) { return run_diff(*request, common); };
}

}  // namespace reloom::cli

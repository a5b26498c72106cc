#include <memory>

#include "cli/comparing.h"
#include "cli/findings.h"
#include "cli/output.h"
#include "cli/saving.h"
#include "cli/subcommand.h"

namespace reloom::cli {
namespace {

struct RepairRequest {
  std::string broken;
  std::string destination;
  std::string base;
  Overlays overlays;
  Target target;
  Saving saving;
};

void print_repairs(std::span<const Finding> repaired, bool dry_run) {
  if (repaired.empty()) {
    print_line(dry_run ? "Found no fault of arrangement, so it would be a copy."
                       : "Found no fault of arrangement, so that is a copy.");
    return;
  }
  print_line((dry_run ? "Would undo " : "Undid ") + count_of(std::ssize(repaired), "fault") + ":");
  for (const std::string& line : summarise(repaired)) print_line("  " + line);
}

int run_repair(const RepairRequest& request, const Common& common) {
  const Weights broken =
      open_side(request.broken, common.with(request.overlays), /*tolerant=*/true);
  const Weights base = open_side(request.base, common, /*tolerant=*/false);
  RepairReport report;
  request.saving.run(common, [&](const SaveOptions& options, const RunOptions& run) {
    report = repair(broken, request.destination, base, request.target, options, run);
    return report.saved;
  });
  print_repairs(report.repaired, request.saving.dry_run());
  return kDone;
}

}  // namespace

Action declare_repair(const Arguments& arguments) {
  const auto request = std::make_shared<RepairRequest>();
  arguments.required("BROKEN", "PATH", request->broken, "A checkpoint or a hub id");
  arguments.required("DST", "PATH", request->destination, "The folder to write");
  arguments.required("--like", "BASE", request->base,
                     "The model that BROKEN was converted or trained from, in any layout");
  arguments.option("--to", "LAYOUT", store_text(request->target.layout),
                   "As for convert. Default: the layout of BROKEN");
  request->overlays.declare_patches(arguments, "--patch", "BROKEN");
  declare_form(arguments, request->target);
  request->saving.declare(arguments);
  return [request](const Common& common) { return run_repair(*request, common); };
}

}  // namespace reloom::cli

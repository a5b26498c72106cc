#include "reloom/patch.h"

#include <optional>

#include "api/state.h"
#include "base/choice.h"
#include "base/json.h"
#include "patches/diffing.h"
#include "publish/staged_file.h"
#include "save/sparse_disk.h"

namespace reloom {
namespace {

PatchReport report_of(const fs::path& path, const PatchHeader& header, const Catalog& catalog) {
  PatchReport report{.path = path,
                     .bytes = header.size,
                     .changed = header.changed,
                     .before = fmt::format("{:016x}", header.before),
                     .after = fmt::format("{:016x}", header.after)};
  for (const Series& series : catalog.series) report.values += series.bytes / series.width;
  return report;
}

PatchReport write_patch(const Checkpoint& before, const Checkpoint& after, const fs::path& path,
                        const DiffOptions& options, const RunOptions& run) {
  if (options.like) fail("--like is for the form sparse_disk; Reloom's own suits any layout");
  std::vector<fs::path> inputs = before.inputs;
  inputs.insert(inputs.end(), after.inputs.begin(), after.inputs.end());
  if (is_file(path) && !is_patch_file(path)) {
    fail("{} exists and is no patch, so it is not replaced", path.string());
  }
  const fs::path destination = file_destination(path, options.overwrite, inputs);
  Runner runner(run);
  Differ differ(before, after, runner);
  std::optional<StagedFile> staged;
  if (!options.dry_run) staged.emplace(destination, options.overwrite, options.fsync);
  PatchWriter writer(staged ? &staged->file() : nullptr, differ.catalog());
  differ.run(writer);
  PatchReport report = report_of(path, writer.finish(), differ.catalog());
  report.notes = differ.notes();
  if (staged) staged->publish();
  return report;
}

PatchReport write_for_vllm(const Checkpoint& before, const Checkpoint& after, const fs::path& path,
                           const DiffOptions& options, const RunOptions& run) {
  const Checkpoint& served = options.like ? WeightsAccess::checkpoint(*options.like) : before;
  return write_sparse_disk(before, after, served, path, options, run);
}

}  // namespace

PatchReport diff(const Weights& before, const Weights& after, const fs::path& patch,
                 const DiffOptions& options, const RunOptions& run) {
  using Writer = decltype(&write_patch);
  return public_call([&] {
    const auto write = choose<Writer>("form", options.form,
                                      {{"reloom", write_patch}, {"sparse_disk", write_for_vllm}});
    return write(WeightsAccess::checkpoint(before), WeightsAccess::checkpoint(after), patch,
                 options, run);
  });
}

std::optional<std::string> describe_patch(const fs::path& path) {
  return public_call([&]() -> std::optional<std::string> {
    if (!is_patch_file(path)) return std::nullopt;
    Catalog catalog;
    const PatchFile patch(open_blob(path), catalog);
    const PatchReport report = report_of(path, patch.header(), catalog);
    return json_text({{"path", path.string()},
                      {"layout", "patch"},
                      {"version", kPatchVersion},
                      {"family", catalog.model_type},
                      {"carried", catalog.carried},
                      {"quantized", catalog.is_quantized()},
                      {"bytes", report.bytes},
                      {"values", report.values},
                      {"changed", report.changed},
                      {"before", report.before},
                      {"after", report.after}});
  });
}

}  // namespace reloom

#include "save/save_adapter.h"

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "adapters/settings.h"
#include "base/choice.h"
#include "publish/folder_plan.h"
#include "publish/staging.h"
#include "save/adapter_file.h"

namespace reloom {
namespace {

void refuse_options_for_models(const Target& target, const SaveOptions& options) {
  const bool quantizes = !target.quant.empty() && target.quant != "keep" && target.quant != "none";
  for (const auto& [is_given, option] : {std::pair{quantizes, "--quant"},
                                         {!target.quant_only.empty(), "--quant-only"},
                                         {!target.quant_except.empty(), "--quant-except"},
                                         {target.like != nullptr, "--like"},
                                         {!target.layer_keys.empty(), "--layer-keys"},
                                         {options.base != nullptr, "--base"},
                                         {options.resume, "--resume"},
                                         {options.part.has_value(), "--part"}}) {
    if (is_given) fail("{} is for a model, and does not apply to an adapter", option);
  }
}

}  // namespace

SaveReport save_adapter(const LoneAdapter& adapter, const fs::path& path, const Target& target,
                        const SaveOptions& options, const RunOptions& run) {
  Runner runner(run);
  const AdapterPlan plan(adapter, target.layout);
  refuse_options_for_models(target, options);
  const auto dtype = choose<std::optional<DType>>(
      "dtype", target.dtype,
      {{"keep", std::nullopt}, {"bf16", DType::kBF16}, {"f16", DType::kF16}, {"f32", DType::kF32}});
  const AdapterFile file(adapter, plan, dtype);
  const std::string config = adapter_config_text(adapter, plan);
  const FolderPlan folder{{{std::string(kAdapterWeightsFile), ""}},
                          {{std::string(kAdapterConfigFile), config}},
                          adapter.companions};

  SaveReport report;
  report.path = path;
  report.files = 2 + std::ssize(folder.copies);
  report.tensors = file.tensors();
  report.bytes = file.size() + std::ssize(config);
  for (const auto& [name, blob] : folder.copies) report.bytes += blob->size();
  report.notes = plan.notes;
  if (file.rounded() > 0) {
    report.notes.push_back(
        fmt::format("{} tensors are rounded to {}", file.rounded(), target.dtype));
  }

  std::vector<fs::path> inputs = adapter.fitted.base.inputs;
  for (const fs::path& input : adapter.fitted.inputs) inputs.push_back(fs::absolute(input));
  const Destination destination(path, options.overwrite, inputs, &folder);
  try {
    destination.check_space(report.bytes);
  } catch (const Error& error) {
    if (!options.dry_run) throw;
    report.notes.push_back(fmt::format("warning: {}", error.what()));
  }
  runner.poll();
  if (options.dry_run) return report;
  Staging staging(destination, options.fsync);
  file.write(staging.path() / kAdapterWeightsFile, options.fsync, runner);
  write_small_files(folder, staging.path(), options.fsync, &runner);
  runner.poll();
  staging.publish();
  report.published = true;
  return report;
}

}  // namespace reloom

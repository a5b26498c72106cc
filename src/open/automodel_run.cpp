#include "open/automodel_run.h"

#include "base/text.h"
#include "checkpoint/folder.h"
#include "open/megatron_run.h"
#include "open/opening.h"
#include "open/run_root.h"

namespace reloom {
namespace {

using Form = SavedModel::Form;

std::optional<SavedModel> weights_in(const fs::path& folder) {
  const bool sharded = std::ranges::any_of(list_folder(folder), is_rank_shard);
  const bool dcp = is_present(folder / kDcpIndexFile) && !is_present(folder / kMegatronMarkerFile);
  if (sharded && dcp) {
    fail("{} holds two sets of weights: sharded safetensors, and {}. Remove the stale one",
         folder.string(), kDcpIndexFile);
  }
  // The ranks' own files come first, since the consolidated ones are made from them afterwards.
  if (sharded || dcp) return SavedModel{folder, sharded ? Form::kSharded : Form::kDcp};
  if (is_safetensors_folder(folder / kConsolidatedFolder)) {
    return SavedModel{folder / kConsolidatedFolder, Form::kConsolidated};
  }
  if (is_present(folder / "adapter_config.json")) return SavedModel{folder, Form::kAdapter};
  return std::nullopt;
}

// NeMo-RL saves step_N/policy/weights/model. What a trainer saved comes before any export.
std::optional<SavedModel> weights_of_step(const fs::path& step) {
  if (holds_megatron_save(step)) return std::nullopt;
  auto own = weights_in(step);
  if (own && (own->form == Form::kSharded || own->form == Form::kDcp)) return own;
  for (const char* below : {"policy/weights/model", "weights/model", "model"}) {
    if (auto found = weights_in(step / below)) return found;
  }
  return own;
}

std::optional<std::string> highest_step(const fs::path& root) {
  std::optional<std::pair<int64_t, std::string>> best;
  for (const std::string& name : list_folder(root)) {
    // Not NeMo-RL's tmp_step_N, which is being written.
    const size_t start = name.starts_with("epoch_") ? name.rfind('_', name.rfind('_') - 1) + 1 : 0;
    const auto step = numbered(name.substr(start), "step_");
    if (step && (!best || *step > best->first)) best = {*step, name};
  }
  return best ? std::optional(best->second) : std::nullopt;
}

void require_finished(const fs::path& step) {
  if (is_present(step / ".incomplete")) {
    fail("the save of {} did not finish, as its .incomplete shows; give an earlier step's folder",
         step.string());
  }
}

}  // namespace

bool is_rank_shard(std::string_view name) {
  return name.starts_with("shard-") && name.ends_with(".safetensors");
}

std::optional<SavedModel> find_saved_model(const fs::path& path) {
  require_finished(path);
  const std::optional<std::string> named = step_named_by_latest(path);
  if (named && is_present(path / kTrackerFile)) {
    fail_rivals(path, path / *named, path / kTrackerFile);
  }
  if (is_present(path / kTrackerFile)) return std::nullopt;
  if (auto found = named ? std::nullopt : weights_of_step(path)) {
    const bool adapter = found->form == Form::kAdapter && found->folder == path;
    if (adapter || found->folder != path) {
      refuse_rival_steps(path, adapter ? path / "adapter_config.json" : found->folder);
    }
    fs::path above = fs::weakly_canonical(path);
    while (above.filename() == "model" || above.filename() == "weights" ||
           above.filename() == "policy") {
      above = above.parent_path();
      require_finished(above);
    }
    return found;
  }
  const std::optional<std::string> step = named ? named : highest_step(path);
  if (!step) return std::nullopt;
  require_finished(path / *step);
  std::optional<SavedModel> found = weights_of_step(path / *step);
  if (!found && named) fail("LATEST in {} names {}, which holds no weights", path.string(), *step);
  if (found && !named) refuse_rival_steps(path, found->folder);
  if (found) found->reason = named ? "named by LATEST" : "in the highest step";
  return found;
}

}  // namespace reloom

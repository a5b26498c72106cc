#include "open/megatron_run.h"

#include <algorithm>
#include <array>

#include "base/checked.h"
#include "base/text.h"
#include "checkpoint/folder.h"
#include "open/megatron_legacy.h"
#include "open/run_root.h"

namespace reloom {
namespace {

bool is_iteration(const fs::path& folder) {
  return is_present(folder / kDcpIndexFile) || is_legacy_iteration(folder);
}

std::optional<std::string> highest(const fs::path& folder, std::string_view prefix) {
  std::optional<std::string> best;
  for (const std::string& name : list_folder(folder)) {
    if (numbered(name, prefix) > (best ? numbered(*best, prefix) : std::nullopt)) best = name;
  }
  return best;
}

MegatronIteration follow_tracker(const fs::path& root) {
  const fs::path tracker = root / kTrackerFile;
  const std::string text(trim(read_file(tracker, kKiB)));
  const std::optional<int64_t> number = parse_count(text);
  if (!number && text != "release") {
    fail("{} should hold an iteration's number or 'release', but holds '{}'", tracker.string(),
         text);
  }
  const std::string name = number ? fmt::format("iter_{:07}", *number) : text;
  if (!is_folder(root / name)) {
    fail("{} names {}, which does not exist; give the folder of the iteration you want",
         tracker.string(), name);
  }
  std::string reason = fmt::format("named by {}", kTrackerFile);
  if (const auto newest = highest(root, "iter_"); newest && numbered(*newest, "iter_") > number) {
    reason += fmt::format("; there is also {}", *newest);
  }
  return {root / name, reason};
}

std::optional<MegatronIteration> choose_iteration(const fs::path& path) {
  if (is_iteration(path)) {
    if (highest(path, "iter_") && is_present(path / kTrackerFile)) {
      fail(
          "{} holds both a checkpoint of its own and a run, and either may be stale. Give {} for "
          "the run, or move the other to a folder of its own",
          path.string(), follow_tracker(path).folder.string());
    }
    return MegatronIteration{path, ""};
  }
  if (is_present(path / kTrackerFile)) return follow_tracker(path);
  if (const auto newest = highest(path, "iter_")) {
    return MegatronIteration{path / *newest, "the highest iteration"};
  }
  if (is_folder(path / "release")) return MegatronIteration{path / "release", "the only one"};
  return std::nullopt;
}

// NeMo-RL saves step_N/policy/weights/iter_0000000.
std::optional<MegatronIteration> choose_in_run(const fs::path& path) {
  const auto step = highest(path, "step_");
  const fs::path start = step ? path / *step : path;
  for (const char* below : {"policy/weights", "policy", "weights"}) {
    auto found = choose_iteration(start / below);
    if (found && step) found->reason = "in the highest step";
    if (found) return found;
  }
  if (step) {
    fail(
        "{} is the highest step, but holds no saved policy. If its save did not finish, give an "
        "earlier step's folder",
        start.string());
  }
  return std::nullopt;
}

}  // namespace

bool holds_megatron_save(const fs::path& folder) {
  return std::ranges::any_of(std::array{"", "policy/weights", "policy", "weights"},
                             [&](auto below) {
                               const fs::path place = folder / below;
                               const auto is_finished = [](const fs::path& iteration) {
                                 return is_present(iteration / kDcpIndexFile) &&
                                        is_present(iteration / kMegatronMarkerFile);
                               };
                               return is_present(place / kTrackerFile) || is_finished(place) ||
                                      is_legacy_iteration(place) ||
                                      (*below != '\0' && is_finished(place / "iter_0000000"));
                             });
}

std::optional<MegatronIteration> find_megatron_iteration(const fs::path& path) {
  auto found = choose_iteration(path);
  if (!found) found = choose_in_run(path);
  if (!found) return std::nullopt;
  // A tracker settles the matter, unless it still names the point that another trainer began from.
  const bool tracked =
      is_present(path / kTrackerFile) && numbered(found->folder.filename().string(), "iter_") > 0;
  if (!tracked && found->folder != path) {
    refuse_rival_steps(path, found->folder, is_present(path / kTrackerFile) ? "iter_" : "");
  }
  const fs::path folder = fs::weakly_canonical(found->folder);
  const fs::path root = folder.parent_path();
  found->tokenizer_folders = {found->folder / "tokenizer"};
  if (root.filename() == "weights")
    found->tokenizer_folders.push_back(root.parent_path() / "tokenizer");
  found->config_folders = {found->folder / kCarriedFolder, found->folder};
  // A run that saves into the root that it started from has its starting point beside it.
  if (numbered(folder.filename().string(), "iter_")) {
    found->config_folders.push_back(root / "release" / kCarriedFolder);
    found->config_folders.push_back(root / "iter_0000000" / kCarriedFolder);
  }
  return found;
}

}  // namespace reloom

#include "open/run_root.h"

#include <algorithm>
#include <chrono>

#include "base/checked.h"
#include "base/text.h"
#include "checkpoint/file_kinds.h"
#include "checkpoint/folder.h"
#include "checkpoint/hub.h"

namespace reloom {
namespace {

// NeMo-RL's are deepest, in policy/weights/iter_0000000.
std::optional<fs::path> find_weights(const fs::path& folder, int levels = 4) {
  const std::vector<std::string> names = list_folder(folder);
  for (const std::string& name : names) {
    const bool is_model = name.find("model") != std::string::npos || name.ends_with(".distcp");
    if (is_model && is_weights_file(name)) return folder / name;
  }
  for (const std::string& name : names) {
    if (levels == 0 || is_hidden(name) || !is_folder(folder / name)) continue;
    if (auto found = find_weights(folder / name, levels - 1)) return found;
  }
  return std::nullopt;
}

// The file is not always JSON, since a logged loss may be NaN.
std::optional<int64_t> trained_steps(const fs::path& state) {
  constexpr std::string_view kKey = "\"global_step\":";
  if (!is_file(state)) return std::nullopt;
  const FileStamps unrecorded;
  const std::string text = read_file(state, kGiB);
  const size_t key = text.find(kKey);
  if (key == std::string::npos) return std::nullopt;
  const std::string_view rest = std::string_view{text}.substr(key + kKey.size());
  return parse_count(trim(rest.substr(0, rest.find_first_of(",}"))));
}

// transformers' Trainer leaves its final model at the top, beside its steps.
bool is_final(const fs::path& file, const Step& step, const fs::path& weights) {
  const fs::path root = file.parent_path();
  if (const auto last = trained_steps(root / "trainer_state.json")) return *last >= step.number;
  if (step.kind != "checkpoint-") return false;
  constexpr auto kSlack = std::chrono::minutes(1);
  std::error_code absent;
  const auto saved = fs::last_write_time(weights, absent);
  const auto exported = fs::last_write_time(file, absent);
  return absent || is_hub_snapshot(root) || saved <= exported + kSlack;
}

}  // namespace

// Only the target's name counts, so that a run can be moved and a pointer cannot lead out of it.
std::optional<std::string> step_named_by_latest(const fs::path& root) {
  fs::path target;
  if (std::error_code absent; fs::is_symlink(root / "LATEST", absent)) {
    target = fs::read_symlink(root / "LATEST");
  } else if (is_folder(root / "LATEST")) {
    return "LATEST";  // A copy followed the link.
  } else if (is_present(root / "LATEST")) {
    target = std::string(trim(read_file(root / "LATEST", 4 * kKiB)));  // Git without links.
  } else if (is_present(root / "LATEST.txt")) {
    target = std::string(trim(read_file(root / "LATEST.txt", 4 * kKiB)));
  } else {
    return std::nullopt;
  }
  const std::string name = (target / "").parent_path().filename().string();
  if (name.empty() || name == "." || name == ".." || !is_folder(root / name)) {
    fail("LATEST in {} names '{}', which is not there; give the folder of the step you want",
         root.string(), target.string());
  }
  return name;
}

void refuse_rival_steps(const fs::path& root, const fs::path& chosen, std::string_view settled) {
  // What lies in one step is of that step.
  if (parse_step(fs::canonical(root).filename().string())) return;
  const auto own = parse_step(chosen.lexically_relative(root).begin()->string());
  std::vector<std::pair<Step, fs::path>> steps;
  for (const fs::path& home : {root, root / "checkpoints", root / "checkpoint"}) {
    for (const std::string& name : list_folder(home)) {
      const auto step = parse_step(name);
      // A run's starting point is never newer.
      if (!step || name == "iter_0000000") continue;
      if (home == root && (step->kind == settled || (own && own->kind == step->kind))) continue;
      steps.emplace_back(*step, home / name);
    }
  }
  std::ranges::sort(steps, std::greater(), [](const auto& step) { return step.first.number; });
  for (const auto& [step, folder] : steps) {
    // An export is often named after the step that it was made from.
    if (own && own->number >= step.number) return;
    const auto weights = find_weights(folder);
    if (!weights) continue;
    if (!is_folder(chosen) && is_final(chosen, step, *weights)) return;
    fail_rivals(root, chosen, folder);
  }
}

void fail_rivals(const fs::path& root, const fs::path& first, const fs::path& second) {
  const bool can_be_given = !is_adapter_file(first.filename().string());
  fail("{} holds two sets of weights, and either may be stale: {} and {}. Give the one you want{}",
       root.string(), first.string(), second.string(),
       can_be_given ? "" : ", in a folder of its own");
}

}  // namespace reloom

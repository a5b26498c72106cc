#include "open/run_root.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <tuple>
#include <utility>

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
  if (const auto last = trained_steps(root / kTrainerStateFile)) return *last >= step.number;
  if (step.kind != "checkpoint-") return false;
  constexpr auto kSlack = std::chrono::minutes(1);
  std::error_code absent;
  const auto saved = fs::last_write_time(weights, absent);
  const auto exported = fs::last_write_time(file, absent);
  return absent || is_hub_snapshot(root) || saved <= exported + kSlack;
}

// A link, a file that holds a name, or the folder itself where a copy followed the link. Only the
// target's name counts, so that a run can be moved and a pointer cannot lead out of it.
std::string name_in(const fs::path& pointer) {
  std::error_code absent;
  const bool is_link = fs::is_symlink(pointer, absent) && !is_file(pointer);
  if (!is_link && is_folder(pointer)) return pointer.filename();
  const fs::path target =
      is_link ? fs::read_symlink(pointer) : fs::path(trim(read_file(pointer, 4 * kKiB)));
  return (target / "").parent_path().filename();
}

// Megatron and slime count in iter_0000007, and verl and SkyRL in global_step_7.
std::string step_counted_in(const fs::path& tracker) {
  const fs::path root = tracker.parent_path();
  const std::string text(trim(read_file(tracker, kKiB)));
  const std::optional<int64_t> number = parse_count(text);
  if (!number && text != "release") {
    fail("{} should hold an iteration's number or 'release', but holds '{}'", tracker.string(),
         text);
  }
  if (!number) return "release";
  const std::string iteration = fmt::format("iter_{:07}", *number);
  const std::string step = fmt::format("global_step_{}", *number);
  if (is_folder(root / iteration) && is_folder(root / step)) {
    fail_rivals(root, root / iteration, root / step);
  }
  const auto is_global = [](const std::string& name) { return name.starts_with("global_step_"); };
  const bool global =
      !is_folder(root / iteration) && std::ranges::any_of(list_folder(root), is_global);
  return global ? step : iteration;
}

}  // namespace

std::optional<Pointer> read_pointer(const Listing& root, bool needed) {
  struct Kind {
    std::string_view file;
    std::string (*read)(const fs::path&);
  };
  constexpr std::array<Kind, 5> kPointers = {{{"LATEST", name_in},
                                              {"LATEST.txt", name_in},
                                              {kTrackerFile, step_counted_in},
                                              {"latest_ckpt_global_step.txt", step_counted_in},
                                              {kDeepSpeedPointer, name_in}}};
  std::optional<Pointer> found;
  for (const auto& [file, read] : kPointers) {
    // Automodel writes the second only where it cannot make the link.
    if (!root.has(file) || (file == "LATEST.txt" && root.has("LATEST"))) continue;
    const std::string name = read(root.folder / file);
    if (name.empty() || name == "." || name == ".." || !is_folder(root.folder / name)) {
      if (!needed) continue;
      fail("{} names '{}', which is not there; give the folder of the step you want",
           (root.folder / file).string(), name);
    }
    if (found && found->target != name) {
      fail("{} holds two runs: {} names {}, and {} names {}. Give the one you want",
           root.folder.string(), found->file, found->target, file, name);
    }
    if (!found) found = Pointer{file, name};
  }
  return found;
}

std::vector<NamedStep> steps_in(const Listing& root) {
  std::vector<NamedStep> steps;
  for (const std::string& name : root.names) {
    const std::optional<Step> step = parse_step(name);
    if (step && is_folder(root.folder / name)) steps.push_back({*step, name});
  }
  // The others' names are also given to exports.
  std::ranges::stable_sort(steps, {}, [](const NamedStep& each) {
    const std::string_view kind = each.step.kind;
    return std::tuple(kind != "step_", kind != "iter_", kind, -each.step.number);
  });
  return steps;
}

bool is_trainers_step(const Listing& folder) {
  const auto is_step = [](const std::string& name) {
    const std::optional<Step> step = parse_step(name);
    return step && step->kind.starts_with("checkpoint");
  };
  return is_step(fs::weakly_canonical(folder.folder).filename()) ||
         (folder.has(kTrainerStateFile) && std::ranges::none_of(folder.names, is_step));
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
    // Under ZeRO-3, Trainer's best model may be a save of DeepSpeed's, named after an earlier step.
    const bool is_deepspeeds = own && own->kind == "global_step" && step.kind == "checkpoint-";
    if (is_deepspeeds && trained_steps(root / kTrainerStateFile) >= step.number) return;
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

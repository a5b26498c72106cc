#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/file_kinds.h"
#include "open/saves.h"

// What a run's root says of its steps. It may hold an export, or another run's steps, beside them.
namespace reloom {

constexpr std::string_view kDeepSpeedPointer = "latest";
constexpr std::string_view kTrainerStateFile = "trainer_state.json";

// A file in which a trainer names its latest step, once that is saved.
struct Pointer {
  std::string_view file;
  std::string target;  // A folder beside it.
};

// Two that disagree are an error. So is one that leads nowhere, if it is `needed`.
std::optional<Pointer> read_pointer(const Listing& root, bool needed);

struct NamedStep {
  Step step;
  std::string name;
};

// One trainer's after another's, and the latest of each first.
std::vector<NamedStep> steps_in(const Listing& root);

// Whether this is one step of transformers' Trainer or of accelerate, and not its root.
bool is_trainers_step(const Listing& folder);

// Throws if `root` holds steps that may be newer than `chosen`, which is a folder in it or a file
// of weights at its top. Steps of the same kind as `chosen`, or of the kind `settled`, do not
// count.
void refuse_rival_steps(const fs::path& root, const fs::path& chosen,
                        std::string_view settled = "");

[[noreturn]] void fail_rivals(const fs::path& root, const fs::path& first, const fs::path& second);

}  // namespace reloom

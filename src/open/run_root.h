#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/file.h"

// A run's root may hold an export, or another run's steps, beside its own.
namespace reloom {

// The folder in `root` that Automodel's LATEST or LATEST.txt names.
std::optional<std::string> step_named_by_latest(const fs::path& root);

// Throws if `root` holds steps that may be newer than `chosen`, which is a folder in it or a file
// of weights at its top. Steps of the same kind as `chosen`, or of the kind `settled`, do not
// count.
void refuse_rival_steps(const fs::path& root, const fs::path& chosen,
                        std::string_view settled = "");

[[noreturn]] void fail_rivals(const fs::path& root, const fs::path& first, const fs::path& second);

}  // namespace reloom

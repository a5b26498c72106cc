#include "cli/comparing.h"

#include "base/error.h"
#include "base/json.h"

namespace reloom::cli {

Weights open_to_compare(const std::filesystem::path& path, const OpenOptions& options) {
  if (!options.config) return Weights::open(path, options);
  try {
    Weights alone = Weights::open(path, {.download = options.download,
                                         .tolerant = options.tolerant,
                                         .lora = options.lora,
                                         .carry = options.carry,
                                         .patches = options.patches});
    const auto layout = required_value<std::string>(parse_json(alone.describe()), "layout");
    if (layout != "megatron" && layout != "automodel") return alone;
  } catch (const Error&) {
    // If the config is not what it lacked, the same error comes again below.
  }
  return Weights::open(path, options);
}

Weights open_side(const std::string& path, const Common& common, bool tolerant) {
  OpenOptions options = common.open;
  options.tolerant = tolerant;
  Weights weights = open_to_compare(path, options);
  std::vector<std::string> notes = weights.notes();
  for (std::string& note : notes) note = fmt::format("{} (in {})", note, path);
  common.print_notes(notes);
  return weights;
}

}  // namespace reloom::cli

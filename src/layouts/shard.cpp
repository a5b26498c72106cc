#include "layouts/shard.h"

namespace reloom {

std::string unwrapped_name(std::string_view name) {
  std::string result;
  while (!name.empty()) {
    const std::string_view part = name.substr(0, name.find('.'));
    name.remove_prefix(std::min(part.size() + 1, name.size()));
    if (part == "module" || part == "_orig_mod" || part == "_checkpoint_wrapped_module" ||
        part == "_fsdp_wrapped_module") {
      continue;
    }
    result += result.empty() ? "" : ".";
    result += part;
  }
  return result;
}

}  // namespace reloom

#pragma once

#include <span>
#include <string_view>

#include "containers/container.h"

namespace reloom::zip {

struct SmallMember {
  std::string_view name;
  std::string_view content;
};

// An uncompressed archive of `members` and one more, whose content goes inside the frame. Each
// content starts at a multiple of 64 bytes, and the archive's length is one too.
Frame frame(std::span<const SmallMember> members, std::string_view last_name, int64_t last_size);

}  // namespace reloom::zip

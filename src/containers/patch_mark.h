#pragma once

#include <algorithm>
#include <iterator>
#include <string_view>

#include "base/blob.h"

namespace reloom {

// The first bytes of a patch of any version. A patch may have any name.
constexpr std::string_view kPatchMagic = "\x89RLPATCH";

inline bool begins_as_patch(const Blob& blob) {
  return blob.read_string(0, std::min(blob.size(), std::ssize(kPatchMagic))) == kPatchMagic;
}

}  // namespace reloom

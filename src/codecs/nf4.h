#pragma once

#include <memory>

#include "base/json_fwd.h"
#include "codecs/codec.h"

namespace reloom {

// bitsandbytes' 4-bit codes. Each picks a value from a table, times the scale of a block that runs
// on from row to row. The block's size is in a plane of JSON that each tensor has.
struct Nf4Form {
  bool fp4 = false;                        // The table is FP4's.
  bool nested = false;                     // The scales are 8-bit codes themselves.
  std::shared_ptr<const Json> settings{};  // Those that declared it, which a copy keeps.
};

CodecPtr nf4_codec(const Nf4Form& form);

// Null for another codec.
const Nf4Form* nf4_form(const Codec& codec);

}  // namespace reloom

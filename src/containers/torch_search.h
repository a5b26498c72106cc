#pragma once

#include <cstdint>
#include <string>

#include "containers/container.h"

namespace reloom {

struct FoundStateDict {
  Container tensors;
  std::string place;   // Such as "state.model". Empty if it is all that was saved.
  int64_t others = 0;  // The entries around it, such as an optimizer's state.
};

// The one model's state dict in a torch.save file, which may lie among a trainer's other state.
// None, several, a pickled module or one rank's part is an error, which names the file.
FoundStateDict find_state_dict(const BlobPtr& blob);

}  // namespace reloom

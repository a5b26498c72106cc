#pragma once

#include <cstdint>
#include <map>
#include <vector>

namespace reloom {

// The experts that another runtime chose, for a pass to take in place of its own.
struct Routing {
  std::map<int, std::vector<std::int64_t>> experts;  // By layer: [token, chosen].
  // Counted by the pass.
  std::int64_t choices = 0;
  std::int64_t departures = 0;  // The choices that it would not have made.
};

}  // namespace reloom

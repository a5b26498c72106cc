#include "models/modules/multipliers.h"

#include "base/made_once.h"
#include "models/module.h"

namespace reloom {

const Module& modules::multipliers() {
  return made_once([] {
    return Module{
        .name = "multipliers",
        .settings = {{&kEmbeddingScale}, {&kScoreScale}, {&kResidualScale}, {&kLogitsDivisor}},
    };
  });
}

}  // namespace reloom

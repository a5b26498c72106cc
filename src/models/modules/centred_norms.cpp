#include "models/modules/centred_norms.h"

#include "base/made_once.h"
#include "models/module.h"

namespace reloom {

const Module& modules::centred_norms() {
  return made_once([] {
    return Module{
        .name = "zero-centred norms",
        .settings = {{&kCentredNorms, "layernorm_zero_centered_gamma", "--apply-layernorm-1p",
                      SettingRow::kOffIfAbsent}},
        .claims = "apply_layernorm_1p",
    };
  });
}

}  // namespace reloom

#include <utility>

#include "save/arrangement.h"

namespace reloom {
namespace {

void refuse_other_choices(const Target& target) {
  if (target.layout != "hf") {
    fail("--like writes a release's own form, so it needs --to hf, and not {}", target.layout);
  }
  for (const auto& [is_given, option] : {std::pair{!target.quant.empty(), "--quant"},
                                         {!target.quant_only.empty(), "--quant-only"},
                                         {!target.quant_except.empty(), "--quant-except"},
                                         {target.dtype != "keep", "--dtype"}}) {
    if (is_given) {
      fail("--like takes each tensor's dtype and encoding from the release; leave out {}", option);
    }
  }
}

}  // namespace

void Arrangement::follow(const Checkpoint& /*checkpoint*/, const Target& target,
                         const Checkpoint* /*release*/) {
  refuse_other_choices(target);
  check_choices(target);
  fail("this call cannot write a model like a release");
}

}  // namespace reloom

#include "codecs/dialect.h"

#include "base/json.h"
#include "codecs/codec.h"

namespace reloom {

bool Dialect::suits_bare_name(std::string_view /*encoding*/) const { return true; }

CodecPtr Dialect::encoder(const Scheme& scheme, const Json& /*settings*/) const {
  check_scheme_options(scheme, {});
  for (const CodecPtr& codec : usual()) {
    if (codec->name == scheme.name) return codec;
  }
  fail("internal error: {} has no {}", name, scheme.name);
}

CodecPtr Dialect::beside_experts(const CodecPtr& codec) const { return codec; }

Json Dialect::write(const CodecUsage& /*usage*/) const { return nullptr; }

Prescription Dialect::prescribe(const Json& /*settings*/) const {
  return {.obstacle = fmt::format("--quant does not write {}", name)};
}

bool Dialect::is_calibration(std::string_view /*tensor*/) const { return false; }

void check_scheme_options(const Scheme& scheme, const SchemeOptions& taken) {
  if (scheme.block && !taken.block) fail("{} has no choice of block or group", scheme.name);
  if (scheme.asymmetric && !taken.asymmetric) fail("{} cannot be asymmetric", scheme.name);
  if (scheme.activations && !taken.activations) {
    fail("{} has no choice of quantizing activations", scheme.name);
  }
  if (scheme.pow2 && !taken.pow2) fail("this form of {} has no option pow2", scheme.name);
  if (scheme.e8m0 && !taken.e8m0) fail("{} has no choice of e8m0 scales", scheme.name);
}

}  // namespace reloom

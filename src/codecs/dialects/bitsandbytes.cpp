// transformers' `bitsandbytes`, in 4 bits.

#include "base/json.h"
#include "codecs/dialect.h"
#include "codecs/nf4.h"

namespace reloom {
namespace {

class BitsAndBytesDialect final : public Dialect {
 public:
  BitsAndBytesDialect() : Dialect("bitsandbytes", "bitsandbytes in 4 bits") {}

  [[nodiscard]] std::vector<CodecPtr> usual() const override {
    return {nf4_codec({.fp4 = false}), nf4_codec({.fp4 = true})};
  }

  [[nodiscard]] std::vector<CodecPtr> read(const Json& settings) const override {
    if (optional_value<std::string>(settings, "quant_method").value_or(name) != name ||
        !optional_value<bool>(settings, "load_in_4bit").value_or(false)) {
      return {};
    }
    const auto type = optional_value<std::string>(settings, "bnb_4bit_quant_type").value_or("fp4");
    if (type != "nf4" && type != "fp4") return {};
    // As in bitsandbytes, each tensor's own planes say whether its scales are nested.
    const auto kept = std::make_shared<const Json>(settings);
    return {nf4_codec({type == "fp4", false, kept}), nf4_codec({type == "fp4", true, kept})};
  }

  [[nodiscard]] Json write(const CodecUsage& usage) const override {
    const Nf4Form* form = nf4_form(*usage.groups.front().codec);
    return form != nullptr && form->settings ? *form->settings : Json();
  }
};

}  // namespace

DialectPtr bitsandbytes_dialect() { return std::make_shared<BitsAndBytesDialect>(); }

}  // namespace reloom

// transformers' `mxfp4`, for GPT-OSS's experts.

#include "base/json.h"
#include "codecs/dialect.h"
#include "codecs/mxfp4.h"

namespace reloom {
namespace {

class GptOssDialect final : public Dialect {
 public:
  GptOssDialect() : Dialect("gpt-oss", "mxfp4") {}

  [[nodiscard]] std::vector<CodecPtr> usual() const override { return {mxfp4_codec()}; }

  [[nodiscard]] std::vector<CodecPtr> read(const Json& settings) const override {
    if (optional_value<std::string>(settings, "quant_method") != "mxfp4") return {};
    return usual();
  }

  [[nodiscard]] Json write(const CodecUsage& /*usage*/) const override {
    return {{"quant_method", "mxfp4"},
            {"modules_to_not_convert",
             {"model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens",
              "lm_head"}}};
  }

  [[nodiscard]] Prescription prescribe(const Json& /*settings*/) const override {
    return {.scheme = "mxfp4"};
  }
};

}  // namespace

DialectPtr gpt_oss_dialect() { return std::make_shared<GptOssDialect>(); }

}  // namespace reloom

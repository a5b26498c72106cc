#include "layouts/mtp.h"

#include "base/json.h"
#include "base/text.h"
#include "models/family.h"

namespace reloom {
namespace {

constexpr const char* kCountKey = "num_nextn_predict_layers";
constexpr int64_t kMostLayers = 16;

bool can_have_mtp(const Architecture& architecture) { return find_family(architecture.family).mtp; }

int64_t declared_count(const Architecture& architecture, const Json& config) {
  const bool stated = can_have_mtp(architecture) && find_value(config, kCountKey) != nullptr;
  return stated ? read_count(config, kCountKey) : 0;
}

}  // namespace

Architecture with_stored_mtp(Architecture architecture,
                             const std::function<bool(std::string_view)>& has) {
  if (!can_have_mtp(architecture)) return architecture;
  // Either tensor is enough, so that the other is reported if it is missing.
  const auto has_either = [&](int64_t number, std::string_view first, std::string_view second) {
    const int64_t layer = std::ssize(architecture.layers) + number;
    return has(fmt::format("model.layers.{}.{}.weight", layer, first)) ||
           has(fmt::format("model.layers.{}.{}.weight", layer, second));
  };
  int64_t count = 0;
  while (count < kMostLayers && has_either(count, "eh_proj", "enorm")) ++count;
  architecture.mtp_layers = count;
  architecture.mtp_vocabulary = count > 0 && has_either(0, "embed_tokens", "shared_head.head");
  return architecture;
}

Architecture with_declared_mtp(Architecture architecture, const Json& config) {
  const int64_t count = declared_count(architecture, config);
  if (count > kMostLayers) fail("'{}' is {}, over the limit of {}", kCountKey, count, kMostLayers);
  architecture.mtp_layers = count;
  architecture.mtp_vocabulary = count > 0;
  return architecture;
}

void write_mtp_count(const Model& model, const Layout& layout, Json& config) {
  if (!can_have_mtp(model.architecture())) return;
  config[kCountKey] = omits_mtp(model, layout) ? 0 : model.architecture().mtp_layers;
  config.erase("num_mtp_layers");  // transformers' other name for it.
}

std::optional<std::string> mtp_note(const Model& model, const Layout& layout, const Json& config) {
  const int64_t held = model.architecture().mtp_layers;
  if (omits_mtp(model, layout)) {
    std::vector<std::string> names;
    for (int layer = model.layers(); layer < model.all_layers(); ++layer) {
      names.push_back(fmt::format("model.layers.{}", layer));
    }
    return fmt::format("{} ({}) is set aside; only the hf layout keeps it", kMtpRule,
                       join(names, ", "));
  }
  const int64_t declared = declared_count(model.architecture(), config);
  if (declared <= held) return std::nullopt;
  return fmt::format("{} is {} in the config, but the weights have {} {} layers; {} is written",
                     kCountKey, declared, held, kMtpRule, held);
}

}  // namespace reloom

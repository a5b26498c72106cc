#include "layouts/mtp.h"

#include "base/json.h"
#include "base/text.h"
#include "models/family.h"

namespace reloom {
namespace {

constexpr const char* kCountKey = "num_nextn_predict_layers";
constexpr int64_t kMostLayers = 16;

int64_t declared_count(const Architecture& architecture, const Json& config) {
  const bool stated = can_have_mtp(architecture) && find_value(config, kCountKey) != nullptr;
  return stated ? read_count(config, kCountKey) : 0;
}

// The first of them is named `layers` and `first_number`.
Architecture with_named_mtp(Architecture architecture, std::string_view layers,
                            int64_t first_number,
                            const std::function<bool(std::string_view)>& has) {
  if (!can_have_mtp(architecture)) return architecture;
  // Either tensor is enough, so that the other is reported if it is missing.
  const auto has_either = [&](int64_t number, std::string_view first, std::string_view second) {
    return has(fmt::format("{}.{}.{}.weight", layers, first_number + number, first)) ||
           has(fmt::format("{}.{}.{}.weight", layers, first_number + number, second));
  };
  int64_t count = 0;
  while (count < kMostLayers && has_either(count, "eh_proj", "enorm")) ++count;
  architecture.mtp_layers = count;
  architecture.mtp_vocabulary = count > 0 && has_either(0, "embed_tokens", "shared_head.head");
  return architecture;
}

}  // namespace

bool can_have_mtp(const Architecture& architecture) { return find_family(architecture.family).mtp; }

Architecture with_stored_mtp(Architecture architecture,
                             const std::function<bool(std::string_view)>& has) {
  const int64_t first = std::ssize(architecture.layers);
  return with_named_mtp(std::move(architecture), "model.layers", first, has);
}

Architecture with_megatron_mtp(Architecture architecture,
                               const std::function<bool(std::string_view)>& has) {
  return with_named_mtp(std::move(architecture), "mtp.layers", 0, has);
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
    return fmt::format("{} ({}) is left out: this layout is the main model's alone", kMtpRule,
                       join(names, ", "));
  }
  const int64_t declared = declared_count(model.architecture(), config);
  if (declared <= held) return std::nullopt;
  return fmt::format(
      "{} is {} in the config, but the weights have {} {} layers; {} is written{}", kCountKey,
      declared, held, kMtpRule, held,
      held == 0 ? ". To restore a base model's, give its folder, with its weights, as --config"
                : "");
}

}  // namespace reloom

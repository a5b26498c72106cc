#include "layouts/mtp.h"

#include "base/json.h"
#include "base/text.h"
#include "models/config.h"
#include "models/family.h"
#include "models/modules/mtp.h"

namespace reloom {
namespace {

constexpr int64_t kMostLayers = 16;
constexpr auto kTower = static_cast<size_t>(Tower::kMtp);

std::optional<int64_t> declared_count(const Settings& settings, const Json& config) {
  if (!can_have_mtp(settings)) return 0;
  const std::string_view root = settings.family->config_root;
  const Json* keys = root.empty() ? &config : find_value(config, root);
  if (keys == nullptr || find_value(*keys, mtp_count_key(settings)) == nullptr) return std::nullopt;
  return read_count(*keys, mtp_count_key(settings));
}

// Whether Hugging Face's names show the first layer's experts as the main model's are released.
bool has_fused_mtp(const Settings& settings, const HasTensor& has) {
  const Family& family = *settings.family;
  if (family.find(ExpertForm::kApart) == nullptr) return false;
  const Stem& stem = family.stems[kTower];
  const auto number = static_cast<int>(stem.numbered_on ? settings[kLayers] : 0);
  const Placed placed{*find_place({family.experts.front().places}, "experts.down"), {}};
  return std::ranges::any_of(
      spellings(prefixes_of({.name = "", .layer = 0}, stem, number), placed.names()), has);
}

Settings with_named_mtp(Settings settings, const Stem& stem, Tables tables, const HasTensor& has) {
  const auto first = static_cast<int>(stem.numbered_on ? settings[kLayers] : 0);
  const int step = stem.layer_a_module && stem.inner.empty() ? kModulesInMtpLayer : 1;
  const auto has_part = [&](int number, std::string_view part) {
    const Place* place = find_place(tables, part);
    // A name outside the layers can be the first layer's alone.
    if (place == nullptr || (number > 0 && place->names.starts_with('/'))) return false;
    const auto prefixes = prefixes_of({.name = "", .layer = number}, stem, first + number * step);
    return std::ranges::any_of(spellings(prefixes, Placed{*place, {}}.names()), has);
  };
  // Either tensor is enough, so that the other is reported if it is missing.
  int count = 0;
  while (count < kMostLayers &&
         (has_part(count, "mtp.merge") || has_part(count, "mtp.embedding_norm"))) {
    ++count;
  }
  settings.set(kMtpLayers, count);
  settings.set(kMtpVocabulary,
               count > 0 && (has_part(0, "mtp.embedding") || has_part(0, "mtp.head")));
  return settings;
}

}  // namespace

bool can_have_mtp(const Settings& settings) {
  return settings.family != nullptr && settings.family->has(modules::mtp());
}

std::string_view mtp_count_key(const Settings& settings) {
  return words_of(settings.family->mtp_keys).front();
}

Settings with_stored_mtp(Settings settings, const HasTensor& has) {
  if (!can_have_mtp(settings)) return settings;
  const Family& family = *settings.family;
  settings.set(kMtpFusedExperts, has_fused_mtp(settings, has));
  return with_named_mtp(std::move(settings), family.stems[kTower], {family.hf}, has);
}

Settings with_megatron_mtp(Settings settings, const HasTensor& has) {
  if (!can_have_mtp(settings)) return settings;
  const FamilyInMegatron& family = settings.family->megatron;
  // A language model that was saved alone has no root.
  return with_named_mtp(
      std::move(settings), family.stems[kTower], {family.places, modules::mtp().megatron},
      [&](std::string_view key) { return has(key) || has(fmt::format("{}{}", family.root, key)); });
}

Settings with_declared_mtp(Settings settings, const Json& config) {
  const int64_t count = declared_count(settings, config).value_or(0);
  if (count > kMostLayers) {
    fail("'{}' is {}, over the limit of {}", mtp_count_key(settings), count, kMostLayers);
  }
  settings.set(kMtpLayers, count);
  settings.set(kMtpVocabulary,
               count > 0 && can_repeat_vocabulary(settings) && !settings[kMtpReleasedBare]);
  return settings;
}

bool may_have_mtp(const Settings& settings, const Json& config) {
  if (const auto count = declared_count(settings, config)) return *count > 0;
  // Engines then assume a layer, if it has names of its own.
  return !settings.family->stems[kTower].numbered_on;
}

bool can_repeat_vocabulary(const Settings& settings) {
  return can_have_mtp(settings) && find_place({settings.family->hf}, "mtp.embedding") != nullptr;
}

bool is_mtp_name(const Settings& settings, std::string_view name) {
  if (!can_have_mtp(settings)) return false;
  const Family& family = *settings.family;
  const Stem& stem = family.stems[kTower];
  const auto starts = [&](const std::string& prefix) { return name.starts_with(prefix); };
  const auto first = static_cast<int>(stem.numbered_on ? settings[kLayers] : 0);
  for (int layer = 0; layer < kMostLayers; ++layer) {
    const auto prefixes = prefixes_of({.name = "", .layer = layer}, stem, first + layer);
    if (std::ranges::any_of(prefixes, starts)) return true;
  }
  return std::ranges::any_of(family.hf, [&](const Place& place) {
    return place.parts.starts_with("mtp.") &&
           std::ranges::count(Placed{place, {}}.names(), fmt::format("/{}", name)) > 0;
  });
}

void write_mtp_count(const Model& model, const Layout& layout, Json& config) {
  if (!can_have_mtp(model.settings())) return;
  const Family& family = *model.settings().family;
  Json& keys = family.config_root.empty() ? config : config[family.config_root];
  for (const std::string_view key : words_of(family.mtp_keys)) {
    keys.erase(key);
    config.erase(key);  // Engines look outside `config_root` first.
  }
  keys[mtp_count_key(model.settings())] = omits_mtp(model, layout) ? 0 : model.layers(Tower::kMtp);
  keys.erase(kMtpFusedExperts.name);
  const auto has = [&](std::string_view name) {
    return std::ranges::find(layout, name, &StoredTensor::name) != layout.end();
  };
  if (model.settings()[kMtpFusedExperts] &&
      with_megatron_mtp(model.settings(), has)[kMtpLayers] > 0) {
    keys[kMtpFusedExperts.name] = true;
  }
}

std::optional<std::string> mtp_note(const Model& model, const Layout& layout, const Json& config) {
  const int64_t held = model.layers(Tower::kMtp);
  if (omits_mtp(model, layout)) {
    std::vector<std::string> names;
    names.reserve(held);
    const Stem& stem = model.settings().family->stems[kTower];
    for (int layer = 0; layer < held; ++layer) {
      names.push_back(fmt::format("{}{}", words_of(stem.layers).front(),
                                  layer + (stem.numbered_on ? model.layers() : 0)));
    }
    return fmt::format("{} ({}) is left out: this layout is the main model's alone", kMtpRule,
                       join(names, ", "));
  }
  const int64_t declared = declared_count(model.settings(), config).value_or(0);
  if (declared <= held) return std::nullopt;
  return fmt::format(
      "{} is {} in the config, but the weights have {} {} layers; {} is written{}",
      mtp_count_key(model.settings()), declared, held, kMtpRule, held,
      held == 0 ? ". To restore a base model's, give its folder, with its weights, as --config"
                : "");
}

}  // namespace reloom

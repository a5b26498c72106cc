#include "layouts/megatron/settings.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "layouts/megatron/padding.h"
#include "layouts/megatron/stated.h"
#include "layouts/mtp.h"
#include "models/comparing.h"
#include "models/config.h"
#include "models/family.h"
#include "models/launch.h"
#include "models/modules/latent_attention.h"
#include "models/modules/rope.h"

namespace reloom {
namespace {

struct Witness {
  std::string origin;
  Settings stated;
};

// What several sources state, the first to state a setting winning.
struct Merged {
  Settings settings;
  std::vector<std::string> disagreements;
};

// A factor means nothing under another kind of scaling.
const SettingValue* testimony(const Witness& source, const AnySetting& setting,
                              const Settings& merged) {
  const bool other_scaling = setting.name.starts_with(kRopeScaling) && &setting != &kRopeType &&
                             source.stated.has(kRopeType) && merged.has(kRopeType) &&
                             source.stated[kRopeType] != merged[kRopeType];
  return other_scaling ? nullptr : source.stated.stated(setting);
}

Merged merge(const std::vector<Witness>& sources, const Family* family) {
  const std::vector<SettingRow> rows = setting_rows(family);
  Merged merged;
  std::map<const AnySetting*, const Witness*> winners;
  for (const SettingRow& row : rows) {
    for (const Witness& source : sources) {
      const SettingValue* value = testimony(source, *row.setting, merged.settings);
      if (value != nullptr && winners.emplace(row.setting, &source).second) {
        merged.settings.set_value(*row.setting, *value);
      }
    }
  }
  for (const SettingRow& row : rows) {
    const AnySetting& setting = *row.setting;
    if (!row.when(merged.settings)) {
      if (!row.is(SettingRow::kKept)) merged.settings.erase(setting);
      continue;
    }
    const SettingValue chosen = merged.settings.value(setting);
    for (const Witness& source : sources) {
      const SettingValue* value = testimony(source, setting, merged.settings);
      if (value == nullptr || same_value(chosen, *value)) continue;
      merged.disagreements.push_back(fmt::format("{} is {} in {}, but {} in {}", setting.name,
                                                 setting.text(chosen), winners.at(&setting)->origin,
                                                 setting.text(*value), source.origin));
    }
  }
  return merged;
}

// Megatron-LM's vocab_size is often the tokenizer's, and a config's counts some of the padding.
Witness hear_trainer(const StatedSettings& trainer, const Family* family,
                     std::optional<int64_t> wanted_vocab) {
  return in_context(trainer.origin, [&] {
    Witness source{trainer.origin, stated_by_fields(trainer.values, family)};
    const auto padded = optional_value<int64_t>(trainer.values, kPaddedVocabField);
    if (!wanted_vocab || !padded) return source;
    const std::optional<int64_t> used = source.stated.find(kVocab);
    if (*wanted_vocab > *padded) {
      if (!used) source.stated.set(kVocab, *padded);
    } else if (used && *used <= *wanted_vocab) {
      source.stated.set(kVocab, *wanted_vocab);
    }
    return source;
  });
}

void ask_for_missing(const Settings& merged, const Family* family,
                     const std::vector<StatedSettings>& trainer, bool trainer_spoke) {
  std::vector<std::string> missing;
  for (const SettingRow& row : setting_rows(family)) {
    const bool needed = row.when(merged) && !row.is(SettingRow::kOptional);
    if (needed && !merged.has(*row.setting)) missing.emplace_back(row.setting->name);
  }
  if (!merged.has(kMaxPositions)) missing.emplace_back(kMaxPositions.name);
  if (missing.empty()) return;
  if (!trainer_spoke) {
    fail(
        "the checkpoint does not describe its model: it has no run_config.yaml or args. Pass "
        "--config with the Hugging Face model that it was trained from, or a whole config.json "
        "with its model_type");
  }
  std::string hint;
  for (const StatedSettings& source : trainer) {
    const Json* padded = find_value(source.values, kPaddedVocabField);
    if (padded == nullptr || merged.has(kVocab) || !hint.empty()) continue;
    hint = fmt::format(" (padded_vocab_size, {}, counts padding too)", padded->dump());
  }
  fail(
      "the checkpoint does not state {}{}. Pass --config with the Hugging Face model that it was "
      "trained from, or with a JSON file that has just these settings, nested as in config.json",
      join(missing, ", "), hint);
}

// What `other` changes of the model that was merged.
std::vector<std::string> changes(const Settings& merged, const Settings& other) {
  const Settings effects = settings_in_effect(other);
  std::vector<std::string> changed;
  for (const SettingRow& row : setting_rows(other.family)) {
    const SettingValue* ours = merged.stated(*row.setting);
    const SettingValue* theirs = effects.stated(*row.setting);
    if (!row.when(merged) || ours == nullptr || theirs == nullptr || same_value(*ours, *theirs)) {
      continue;
    }
    changed.push_back(fmt::format("{} as {}", row.setting->name, row.setting->text(*ours)));
  }
  return changed;
}

void check_patterns(const Settings& merged, const Family* family) {
  for (const SettingRow& row : setting_rows(family)) {
    const auto* pattern = std::get_if<PerLayer>(merged.stated(*row.setting));
    if (pattern == nullptr || std::ssize(*pattern) == merged[kLayers]) continue;
    fail("{} covers {} layers, but {} is {}", row.setting->name, pattern->size(), kLayers.name,
         merged[kLayers]);
  }
}

// A family fits if its config.json can state the model: that is, reading one gives the model back.
MegatronModel in_family(const Settings& merged, const Family& family, const Json& base) {
  Settings whole = merged;
  whole.family = &family;
  for (const Module* module : modules_to_compare(&family)) {
    if (module->complete != nullptr) module->complete(whole);
  }
  Json config = write_config(whole, base);
  Settings read = read_config(config, family);
  if (const auto lost = changes(merged, read); !lost.empty()) {
    fail("its config cannot state {}", list_some(lost));
  }
  require_known_maths(read, "Megatron");
  return {std::move(read), std::move(config), {}};
}

MegatronModel in_first_family(const Settings& merged, std::span<const Family> candidates,
                              const Json& base) {
  std::vector<std::string> reasons;
  for (const Family& family : candidates) {
    try {
      MegatronModel found = in_family(merged, family, base);
      found.notes.push_back(
          fmt::format("the checkpoint's settings are those of {}", family.model_type));
      return found;
    } catch (const Error& error) {
      reasons.push_back(fmt::format("{}: {}", family.model_type, error.what()));
    }
  }
  fail(
      "the checkpoint's settings fit no supported family that they alone can name ({}). Pass "
      "--config with the Hugging Face model that it was trained from",
      join(reasons, "; "));
}

// Megatron-LM has no flags for these two, so its args record them only if a provider set them. With
// other values in the config, only the user knows which were trained.
void presume_default_betas(std::vector<Witness>& trainer) {
  const auto states = [](const Witness& source) { return source.stated.has(kBetaFast); };
  if (trainer.empty() || std::ranges::any_of(trainer, states) ||
      trainer.front().stated[kRopeType] != "yarn") {
    return;
  }
  Settings usual;
  usual.set(kBetaFast, kBetaFast.off);
  usual.set(kBetaSlow, kBetaSlow.off);
  trainer.push_back(
      {"Megatron's defaults, which hold unless the model provider replaced them", usual});
}

bool trained_with_other_latent_eps(const Settings& settings,
                                   const std::vector<StatedSettings>& trainer) {
  const auto set_it = [](const StatedSettings& source) {
    const auto eps = optional_value<double>(source.values, "attention_latent_norm_epsilon");
    return eps && same_value(*eps, kLatentNormEps);
  };
  return has_other_latent_eps(settings) && !trainer.empty() &&
         std::ranges::none_of(trainer, set_it);
}

std::optional<int64_t> stated_layers(const std::vector<StatedSettings>& trainer) {
  for (const StatedSettings& source : trainer) {
    const auto layers = in_context(source.origin, [&] {
      const auto count = optional_value<int64_t>(source.values, "num_layers");
      return count ? std::optional(checked_layer_count(*count)) : std::nullopt;
    });
    if (layers) return layers;
  }
  return std::nullopt;
}

void add_notes(const Merged& merged, const std::vector<StatedSettings>& trainer,
               bool positions_given, MegatronModel& model) {
  for (const std::string& disagreement : merged.disagreements) {
    model.notes.push_back(disagreement + "; the first was taken");
  }
  if (trained_with_other_latent_eps(model.settings, trainer)) {
    model.notes.push_back(fmt::format(
        "Megatron trained the latent norms with an epsilon of {}, which vLLM also uses; "
        "transformers and Reloom run them with {} whatever the config says",
        model.settings[kNormEps], kLatentNormEps));
  }
  if (!positions_given) {
    model.notes.push_back(fmt::format(
        "max_position_embeddings is the trainer's {}; --config can give the model's own",
        model.settings[kMaxPositions]));
  }
}

// `named` stands in for the family of a whole config, and may be null.
MegatronModel resolve_as(const Family* named, const std::vector<StatedSettings>& trainer,
                         const std::optional<StatedSettings>& config, Prefer prefer) {
  const std::optional<int64_t> layers = stated_layers(trainer);
  std::optional<Settings> complete;
  Settings configured;
  if (config) {
    configured = in_context(config->origin, [&] {
      if (find_value(config->values, "model_type") == nullptr) {
        return stated_by_partial_config(config->values, layers);
      }
      return settings_in_effect(complete.emplace(read_config(config->values)));
    });
  }
  const Family* family = complete ? complete->family : named;
  std::vector<Witness> sources;
  for (const StatedSettings& source : trainer) {
    in_context(source.origin, [&] { refuse_foreign_code(source.values, family); });
    sources.push_back(hear_trainer(source, family, configured.find(kVocab)));
  }
  if (complete && (*complete)[kLatent]) presume_default_betas(sources);
  if (config) {
    const auto place = prefer == Prefer::kCheckpoint ? sources.end() : sources.begin();
    sources.insert(place, {config->origin, configured});
  }

  Merged merged = merge(sources, family);
  for (const auto& [key, value] : configured.foreign) {
    const std::string text = fmt::format("{} is {} in {}, which Megatron cannot have trained", key,
                                         value, config->origin);
    if (prefer != Prefer::kConfig) fail("{}. To keep it all the same, pass --prefer config", text);
    merged.disagreements.push_back(text);
  }
  if (prefer == Prefer::kNeither && !merged.disagreements.empty()) {
    fail(
        "the model's descriptions disagree: {}. Choose with --prefer config or --prefer checkpoint",
        join(merged.disagreements, "; "));
  }
  // A trainer's value is often just the length that it trained at.
  if (configured.has(kMaxPositions)) merged.settings.set(kMaxPositions, configured[kMaxPositions]);
  ask_for_missing(merged.settings, family, trainer, layers.has_value());
  check_patterns(merged.settings, family);

  const Json base = config ? config->values : Json::object();
  MegatronModel model;
  if (!complete) {
    model = in_first_family(merged.settings,
                            family == nullptr ? guessable_families() : std::span(family, 1), base);
  } else if (changes(merged.settings, *complete).empty()) {
    model = {*complete, write_config(*complete, base), {}};
  } else {
    model = in_context(fmt::format("{} describes a {} model", config->origin, family->model_type),
                       [&] { return in_family(merged.settings, *family, base); });
  }
  add_notes(merged, trainer, configured.has(kMaxPositions), model);
  return model;
}

}  // namespace

void check_live_settings(const Json& fields, const Json& config) {
  const Settings settings = read_config(config);
  require_known_maths(settings, "Megatron");
  if (optional_value<int64_t>(fields, "mtp_num_layers") > 0 && !can_have_mtp(settings)) {
    refuse_field("mtp_num_layers", fields.at("mtp_num_layers"),
                 fmt::format("{} has no names for {}", settings.family->model_type, kMtpRule));
  }
  const Merged merged =
      merge({{"the config", settings_in_effect(settings)},
             hear_trainer({"the Megatron model", fields}, settings.family, settings[kVocab])},
            settings.family);
  if (!merged.disagreements.empty()) {
    fail("the config is not this model's: {}", join(merged.disagreements, "; "));
  }
}

MegatronModel resolve_megatron_model(const std::vector<StatedSettings>& trainer,
                                     const std::optional<StatedSettings>& config, Prefer prefer) {
  const bool complete = config && find_value(config->values, "model_type") != nullptr;
  std::vector<const Family*> named;
  if (!complete) named = families_named_by_code(trainer);
  if (named.size() < 2)
    return resolve_as(named.empty() ? nullptr : named[0], trainer, config, prefer);
  // A dense family and one with experts may share their code.
  std::vector<std::string> reasons;
  for (const Family* family : named) {
    try {
      return resolve_as(family, trainer, config, prefer);
    } catch (const Error& error) {
      reasons.push_back(fmt::format("as {}: {}", family->model_type, error.what()));
    }
  }
  throw_error(join(reasons, "; "));
}

}  // namespace reloom

#include "layouts/megatron/settings.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "layouts/megatron/facts.h"
#include "layouts/megatron/unsupported.h"
#include "layouts/mtp.h"
#include "models/config.h"
#include "models/family.h"

namespace reloom {
namespace {

// The facts of several sources, the first to state one winning.
struct Merged {
  Json facts = Json::object();
  std::map<std::string, std::string> origins;
  std::vector<std::string> disagreements;
};

// A factor means nothing under another kind of scaling.
bool is_foreign_rope_fact(const std::string& name, const Json& source, const Json& merged) {
  const Json* own = find_value(source, fact::kRopeType);
  const Json* chosen = find_value(merged, fact::kRopeType);
  return name.starts_with(fact::kRopeScaling) && name != fact::kRopeType && own != nullptr &&
         chosen != nullptr && *own != *chosen;
}

Merged merge(const std::vector<StatedSettings>& sources) {
  Merged merged;
  for (const StatedSettings& source : sources) {
    for (const auto& [name, value] : source.values.items()) {
      if (merged.facts.contains(name) || is_foreign_rope_fact(name, source.values, merged.facts)) {
        continue;
      }
      merged.facts[name] = value;
      merged.origins[name] = source.origin;
    }
  }
  for (const std::string& name : deciding_facts(merged.facts)) {
    for (const StatedSettings& source : sources) {
      const Json* value = find_value(source.values, name);
      if (value == nullptr || is_foreign_rope_fact(name, source.values, merged.facts) ||
          same_fact(merged.facts.at(name), *value)) {
        continue;
      }
      // Patterns are shown whole, since they may differ in the last layer.
      merged.disagreements.push_back(
          fmt::format("{} is {} in {}, but {} in {}", name, merged.facts.at(name).dump(),
                      merged.origins.at(name), value->dump(), source.origin));
    }
  }
  return merged;
}

// Megatron-LM's vocab_size is often the tokenizer's, and a config's counts some of the padding.
void accept_vocab_within_padding(const Json& config, Json& trainer) {
  const Json* wanted = find_value(config, fact::kVocab);
  const Json* used = find_value(trainer, fact::kVocab);
  const Json* padded = find_value(trainer, fact::kPaddedVocab);
  if (wanted == nullptr || padded == nullptr) return;
  if (*wanted > *padded) {
    if (used == nullptr) trainer[fact::kVocab] = *padded;
  } else if (used != nullptr && *used <= *wanted) {
    trainer[fact::kVocab] = *wanted;
  }
}

void ask_for_missing(const Json& facts, bool trainer_spoke) {
  std::vector<std::string> missing = deciding_facts(facts);
  missing.emplace_back(fact::kMaxPositions);
  std::erase_if(missing, [&](const std::string& name) { return facts.contains(name); });
  if (missing.empty()) return;
  if (!trainer_spoke) {
    fail(
        "the checkpoint does not describe its model: it has no run_config.yaml or args. Pass "
        "--config with the Hugging Face model that it was trained from, or a whole config.json "
        "with its model_type");
  }
  std::string hint;
  if (!facts.contains(fact::kVocab) && facts.contains(fact::kPaddedVocab)) {
    hint = fmt::format(" (padded_vocab_size, {}, counts padding too)",
                       facts.at(fact::kPaddedVocab).dump());
  }
  fail(
      "the checkpoint does not state {}{}. Pass --config with the Hugging Face model that it was "
      "trained from, or with a JSON file that has just these settings, nested as in config.json",
      join(missing, ", "), hint);
}

// What `other` changes of the model that `facts` describe.
std::vector<std::string> changes(const Json& facts, const Json& other) {
  std::vector<std::string> changed;
  for (const std::string& name : deciding_facts(facts)) {
    const Json* value = find_value(other, name);
    if (value != nullptr && !same_fact(facts.at(name), *value)) {
      changed.push_back(fmt::format("{} as {}", name, json_brief(facts.at(name))));
    }
  }
  return changed;
}

// A family fits if its config.json can state the model: that is, reading one gives the model back.
MegatronModel in_family(const Json& facts, Architecture model, const Json& base) {
  Json config = write_config(model, base);
  model = read_architecture(config);
  if (const auto lost = changes(facts, facts_of(model)); !lost.empty()) {
    fail("its config cannot state {}", list_some(lost));
  }
  return {std::move(model), std::move(config), {}};
}

MegatronModel in_first_family(const Json& facts, const Json& base) {
  Architecture model = architecture_of(facts);
  std::vector<std::string> reasons;
  for (const Family* candidate : families()) {
    const std::string_view family = candidate->model_type;
    model.family = family;
    try {
      MegatronModel found = in_family(facts, model, base);
      found.notes.push_back(fmt::format("the checkpoint's settings are those of {}", family));
      return found;
    } catch (const Error& error) {
      reasons.push_back(fmt::format("{}: {}", family, error.what()));
    }
  }
  fail("the checkpoint's settings fit no supported family ({})", join(reasons, "; "));
}

// Megatron-LM has no flags for these two, so its args record them only if a provider set them. With
// other values in the config, only the user knows which were trained.
void presume_default_betas(const Architecture& configured, std::vector<StatedSettings>& trainer) {
  static constexpr const char* kFast = "rope_scaling.beta_fast";
  const auto states = [](const StatedSettings& source) { return source.values.contains(kFast); };
  if (trainer.empty() || !configured.latent || std::ranges::any_of(trainer, states) ||
      optional_value<std::string>(trainer.front().values, fact::kRopeType) != "yarn") {
    return;
  }
  const Rope usual;
  trainer.push_back({"Megatron's defaults, which hold unless the model provider replaced them",
                     {{kFast, usual.beta_fast}, {"rope_scaling.beta_slow", usual.beta_slow}}});
}

bool trained_with_other_latent_eps(const Architecture& model,
                                   const std::vector<StatedSettings>& trainer) {
  const auto set_it = [](const StatedSettings& source) {
    return same_fact(source.values.value(fact::kLatentEps, Json()), LatentAttention::kNormEps);
  };
  return model.latent && !same_fact(model.norm_eps, LatentAttention::kNormEps) &&
         !trainer.empty() && std::ranges::none_of(trainer, set_it);
}

std::optional<std::int64_t> stated_layers(const std::vector<StatedSettings>& trainer) {
  for (const StatedSettings& source : trainer) {
    if (const auto layers = optional_value<std::int64_t>(source.values, fact::kLayers)) {
      return layers;
    }
  }
  return std::nullopt;
}

}  // namespace

void check_live_settings(const Json& fields, const Json& config) {
  const Architecture architecture = read_architecture(config);
  const Json config_facts = facts_of(architecture);
  if (optional_value<std::int64_t>(fields, "mtp_num_layers") > 0 && !can_have_mtp(architecture)) {
    refuse_setting("mtp_num_layers", fields.at("mtp_num_layers"),
                   fmt::format("{} has no names for {}", architecture.family, kMtpRule));
  }
  StatedSettings live = settings_from_fields(fields, "the Megatron model");
  accept_vocab_within_padding(config_facts, live.values);
  const Merged merged = merge({{"the config", config_facts}, live});
  if (!merged.disagreements.empty()) {
    fail("the config is not this model's: {}", join(merged.disagreements, "; "));
  }
}

MegatronModel resolve_megatron_model(const std::vector<StatedSettings>& trainer,
                                     const std::optional<StatedSettings>& config, Prefer prefer) {
  const std::optional<std::int64_t> layers = stated_layers(trainer);
  std::vector<StatedSettings> sources = trainer;
  std::optional<Architecture> complete;
  Json config_facts = Json::object();
  if (config) {
    config_facts = in_context(config->origin, [&] {
      if (find_value(config->values, "model_type") == nullptr) {
        return facts_of_partial_config(config->values, layers);
      }
      return facts_of(complete.emplace(read_architecture(config->values)));
    });
    if (complete) presume_default_betas(*complete, sources);
    for (StatedSettings& source : sources) accept_vocab_within_padding(config_facts, source.values);
    const auto place = prefer == Prefer::kCheckpoint ? sources.end() : sources.begin();
    sources.insert(place, {config->origin, config_facts});
  }

  Merged merged = merge(sources);
  if (prefer == Prefer::kNeither && !merged.disagreements.empty()) {
    fail(
        "the model's descriptions disagree: {}. Choose with --prefer config or --prefer checkpoint",
        join(merged.disagreements, "; "));
  }
  // A trainer's value is often just the length that it trained at.
  const Json* positions = find_value(config_facts, fact::kMaxPositions);
  if (positions != nullptr) merged.facts[fact::kMaxPositions] = *positions;
  ask_for_missing(merged.facts, layers.has_value());

  MegatronModel model;
  if (config && complete) {
    Architecture chosen =
        changes(merged.facts, config_facts).empty() ? *complete : architecture_of(merged.facts);
    chosen.family = complete->family;
    model = in_context(fmt::format("{} describes a {} model", config->origin, chosen.family),
                       [&] { return in_family(merged.facts, chosen, config->values); });
  } else {
    model = in_first_family(merged.facts, config ? config->values : Json::object());
  }
  for (const std::string& disagreement : merged.disagreements) {
    model.notes.push_back(disagreement + "; the first was taken");
  }
  if (trained_with_other_latent_eps(model.architecture, trainer)) {
    model.notes.push_back(fmt::format(
        "Megatron trained the latent norms with an epsilon of {}, which vLLM also uses; "
        "transformers and Reloom run them with {} whatever the config says",
        model.architecture.norm_eps, LatentAttention::kNormEps));
  }
  if (positions == nullptr) {
    model.notes.push_back(fmt::format(
        "max_position_embeddings is the trainer's {}; --config can give the model's own",
        model.architecture.max_positions));
  }
  return model;
}

}  // namespace reloom

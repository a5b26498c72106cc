#include "layouts/megatron/launch.h"

#include <optional>

#include "base/error.h"
#include "base/text.h"
#include "layouts/megatron/hybrid.h"
#include "layouts/megatron/layout.h"
#include "models/config.h"
#include "models/family.h"
#include "models/launch.h"
#include "models/modules/mlp.h"

namespace reloom {
namespace {

using Row = SettingRow;

// The flags that are about the run, and no one module's. They follow the modules'.
constexpr auto kRunRows = std::to_array<Row>({
    {nullptr, "moe_layer_freq", "--moe-layer-freq"},
    {nullptr, "hybrid_layer_pattern", "--hybrid-layer-pattern"},
    {nullptr, "bias_dropout_fusion", "--no-bias-dropout-fusion", Row::kLateFlag | Row::kNegated},
    {nullptr, "bias_gelu_fusion", "--no-bias-gelu-fusion", Row::kLateFlag | Row::kNegated},
    {nullptr, "yarn_fusion", "--no-rope-fusion", Row::kLateFlag | Row::kNegated},
    {nullptr, "hidden_dropout", "--hidden-dropout", Row::kLateFlag},
    {nullptr, "attention_dropout", "--attention-dropout", Row::kLateFlag},
    {nullptr, "bf16", "--bf16", Row::kLateFlag},
    {nullptr, "fp16", "--fp16", Row::kLateFlag},
    {nullptr, "model_provider", "--custom-model-provider-path", Row::kLateFlag},
});

void add_module(const Module& module, const Settings& settings, Launch& launch) {
  for (const Row& row : module.settings) {
    if (row.setting == nullptr || row.field.empty()) continue;
    const SettingValue value = settings.value(*row.setting);
    const bool applies = row.when == nullptr || row.when(settings) || row.is(Row::kKept);
    if (!applies || (row.is(Row::kOnlyIfOn) && value == row.setting->off_value())) continue;
    launch.fields.emplace(row.field, as_json(value));  // Some settings share one.
  }
  if (module.write_fields != nullptr) module.write_fields(settings, launch);
}

void add_flag(const Row& row, const Json& values, std::vector<std::string>& words) {
  const Json* value = find_value(values, row.field);
  if (row.flag.empty() || value == nullptr) return;
  if (value->is_boolean() && value->get<bool>() == row.is(Row::kNegated)) return;
  words.emplace_back(row.flag);
  if (value->is_string()) {
    words.push_back(value->get<std::string>());
  } else if (value->is_number_float()) {
    words.push_back(fmt::format("{}", value->get<double>()));  // Whole numbers have no point.
  } else if (!value->is_boolean()) {
    words.push_back(value->dump());
  }
}

Json flag_values(const Launch& launch) {
  Json values = launch.fields;
  values.update(launch.arguments);
  if (launch.flavor == MegatronFlavor::kSlime &&
      (launch.needs_provider || !launch.beyond_flags.empty())) {
    values["model_provider"] = "reloom.slime.model_provider";
    // slime's Megatron rejects "yarn". The provider sets it, and the rest of YaRN, from the config.
    values["position_embedding_type"] = "rope";
    for (const auto& item : launch.fields.items()) {
      if (item.key().starts_with("yarn_")) values.erase(item.key());
    }
  }
  // Some fused RoPE drops YaRN's scale.
  if (values["position_embedding_type"] == "yarn") values["yarn_fusion"] = false;
  return values;
}

std::optional<std::string> why_no_flags(const Launch& launch) {
  const bool slime = launch.flavor == MegatronFlavor::kSlime;
  if (launch.beyond_flags.empty() || (slime && !launch.beyond_provider)) return std::nullopt;
  return fmt::format(
      "no launch flags would build this model: Megatron-LM has none for {}. --to megatron-bridge "
      "writes a run_config.yaml that builds it{}",
      join(launch.beyond_flags, ", or for "),
      launch.beyond_provider ? "" : ", and --to slime gives flags with a model provider");
}

Launch checked_launch(const Model& model, const MegatronLaunch& asked) {
  Launch launch = describe_launch(model, asked);
  if (!launch.refusals.empty()) throw_error(launch.refusals.front());
  const bool slime = asked.flavor == MegatronFlavor::kSlime;
  const FamilyInMegatron& family = model.settings().family->megatron;
  if (slime && !family.lacking_slime.empty()) {
    fail("{} has no layout for slime: {}", model.model_type(), family.lacking_slime);
  }
  if (asked.layer_keys == LayerKeys::kUndoubled &&
      family.hybrid != FamilyInMegatron::Hybrid::kDoubled) {
    fail("Megatron never doubles the layers of {}; use --layer-keys per-layer", model.model_type());
  }
  if (const auto reason = why_no_flags(launch); reason && slime) throw_error(*reason);
  if (asked.layer_keys == LayerKeys::kSingleton) fail("singleton keys can only be read");
  if (asked.layer_keys == LayerKeys::kStacked && layers_differ(model)) {
    fail(
        "layers of different kinds, such as dense and MoE layers, cannot be stacked in one tensor; "
        "use --layer-keys per-layer");
  }
  if (const LayerKeys wanted = default_layer_keys(model, asked.flavor);
      slime && asked.layer_keys != wanted) {
    fail(
        "slime's scripts ask for {} keys in this model. It would skip {} ones without an error and "
        "train on random layers; leave out --layer-keys",
        name_of(wanted), name_of(asked.layer_keys));
  }
  return launch;
}

}  // namespace

Launch describe_launch(const Model& model, const MegatronLaunch& asked) {
  const Family& family = megatron_family(model);
  const Settings& settings = model.settings();
  require_known_maths(settings, "Megatron");
  Launch launch{asked.flavor, is_hybrid(model, asked.layer_keys)};
  launch.fields = {{"hidden_dropout", 0.0},
                   {"attention_dropout", 0.0},
                   {"bf16", asked.dtype == DType::kBF16},
                   {"fp16", asked.dtype == DType::kF16}};
  for (const Module* module : family.modules) {
    if (module->when(settings)) add_module(*module, settings, launch);
  }
  // Any list makes Megatron look for per-layer keys, even in a dense model.
  if (asked.layer_keys != LayerKeys::kStacked) {
    launch.fields.emplace("moe_layer_freq", settings[kMoeLayers]);
  }
  if (launch.hybrid) write_hybrid_fields(model, launch);
  if (!family.megatron.note.empty()) launch.notes.emplace_back(family.megatron.note);
  return launch;
}

LayerKeys default_layer_keys(const Model& model, MegatronFlavor flavor) {
  if (is_hybrid(model, LayerKeys::kPerLayer)) {
    // slime builds only GPT models.
    return flavor == MegatronFlavor::kSlime ? LayerKeys::kUndoubled : LayerKeys::kPerLayer;
  }
  const bool listed = flavor == MegatronFlavor::kSlime && has_moe_layers(model.settings());
  return layers_differ(model) || listed ? LayerKeys::kPerLayer : LayerKeys::kStacked;
}

void check_megatron_can_run(const Model& model, const MegatronLaunch& launch) {
  checked_launch(model, launch);
}

void check_has_flags(const Model& model, const MegatronLaunch& launch) {
  if (const auto reason = why_no_flags(checked_launch(model, launch))) throw_error(*reason);
}

std::vector<std::string> megatron_flags(const Model& model, const MegatronLaunch& launch) {
  const Launch described = checked_launch(model, launch);
  if (why_no_flags(described)) return {};
  std::vector<Row> rows;
  for (const Module* module : model.settings().family->modules) {
    rows.insert(rows.end(), module->settings.begin(), module->settings.end());
  }
  rows.insert(rows.end(), kRunRows.begin(), kRunRows.end());
  std::ranges::stable_sort(rows, {}, [](const Row& row) {
    return std::pair(!row.is(Row::kSizeFlag), row.is(Row::kLateFlag));
  });
  const Json values = flag_values(described);
  std::vector<std::string> words;
  for (const Row& row : rows) add_flag(row, values, words);
  if (described.hybrid) {
    words.insert(words.end(),
                 {"--spec", "megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec"});
  }
  return words;
}

std::vector<std::string> megatron_launch_notes(const Model& model, const MegatronLaunch& launch) {
  Launch described = describe_launch(model, launch);
  if (auto reason = why_no_flags(described); reason && launch.flavor == MegatronFlavor::kMegatron) {
    described.notes.push_back(std::move(*reason));
  }
  return std::move(described.notes);
}

// There are no `args`: no loader needs them, and Megatron-LM would hold a run to their values.
Json megatron_common_state() {
  return {{"checkpoint_version", 3.0},
          {"iteration", 0},
          {"content_metadata",
           {{"singleton_local_shards", false}, {"chained_optim_avoid_prefix", true}}}};
}

}  // namespace reloom

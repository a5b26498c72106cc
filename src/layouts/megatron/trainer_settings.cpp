// Spells `args` and run_config.yaml as the fields of Megatron-Bridge's provider, which are those of
// TransformerConfig and GPTModel together.

#include <algorithm>
#include <array>
#include <utility>

#include "base/checked.h"
#include "base/error.h"
#include "layouts/megatron/settings.h"
#include "layouts/megatron/unsupported.h"
#include "layouts/megatron/yaml.h"
#include "models/family.h"
#include "models/launch.h"

namespace reloom {
namespace {

void fill_from(Json& fields, const char* field, const Json* value) {
  if (value != nullptr && find_value(fields, field) == nullptr) fields[field] = *value;
}

void respell_yarn_args(const Json& args, Json& fields) {
  if (is_on(args, "enable_gpt_oss")) {  // ModelOpt's builder sets YaRN up behind the arguments.
    fields["position_embedding_type"] = "yarn";
    return;
  }
  // The parser's default of 1 means that the flag was not given, and YaRN was set up in code.
  if (optional_value<std::string>(fields, "position_embedding_type") != "yarn" ||
      optional_value<double>(args, "rotary_scaling_factor").value_or(1) == 1) {
    return;
  }
  fill_from(fields, "yarn_rotary_scaling_factor", find_value(args, "rotary_scaling_factor"));
  fill_from(fields, "yarn_mscale", find_value(args, "mscale"));
  fill_from(fields, "yarn_mscale_all_dim", find_value(args, "mscale_all_dim"));
  // What Megatron-LM takes for a flag that it has and was not given.
  const Json defaults = {{"yarn_original_max_position_embeddings", 4096},
                         {"yarn_beta_fast", 32},
                         {"yarn_beta_slow", 1},
                         {"yarn_correction_range_round_to_int", true}};
  for (const auto& [key, value] : defaults.items()) {
    if (args.contains(key)) fill_from(fields, key.c_str(), &value);
  }
}

Json fields_of_args(const Json& args) {
  if (!args.is_object()) fail("args should be a namespace, not {}", json_brief(args));
  constexpr std::array<std::pair<const char*, const char*>, 6> kRenamed{
      {{"apply_layernorm_1p", "layernorm_zero_centered_gamma"},
       {"num_experts", "num_moe_experts"},
       {"encoder_num_layers", "num_layers"},
       {"norm_epsilon", "layernorm_epsilon"},
       {"use_rope_scaling", "rope_scaling"},
       {"rotary_seq_len_interpolation_factor", "seq_len_interpolation_factor"}}};
  Json fields = args;
  for (const auto& [arg, field] : kRenamed) fill_from(fields, field, find_value(args, arg));
  if (const Json* positions = find_value(args, "max_position_embeddings")) {
    fields["seq_length"] = *positions;
  }
  if (const auto untied = optional_value<bool>(args, "untie_embeddings_and_output_weights")) {
    fields["share_embeddings_and_output_weights"] = !*untied;
  }
  if (optional_value<bool>(args, "group_query_attention") == false) {
    fields.erase("num_query_groups");  // It holds the parser's default of 1.
  }
  if (is_on(args, "use_rotary_position_embeddings")) fields["position_embedding_type"] = "rope";
  if (const auto swiglu = optional_value<bool>(args, "swiglu")) {
    const char* other = is_on(args, "quick_geglu") ? "quick_gelu" : "gelu";
    fields["activation_func"] = *swiglu ? "silu" : other;
    fields["gated_linear_unit"] = true;
  }
  if (is_on(args, "squared_relu")) {
    fields.update({{"activation_func", "squared_relu"}, {"gated_linear_unit", false}});
  }
  respell_yarn_args(args, fields);
  return fields;
}

// The classes and specs that the fields name.
std::vector<std::pair<const char*, std::string>> code_in(const Json& fields) {
  std::vector<std::pair<const char*, std::string>> names;
  for (const char* field :
       {"_target_", "transformer_layer_spec", "hybrid_stack_spec", "mamba_stack_spec"}) {
    const Json* value = find_value(fields, field);
    if (value != nullptr) names.emplace_back(field, target_name(*value, field));
  }
  return names;
}

bool is_shared_code(std::string_view name) {
  constexpr std::array kShared{
      "megatron.bridge.models.gpt_provider.",
      "megatron.bridge.models.gpt.",
      "megatron.bridge.models.hybrid.",
      "megatron.bridge.models.hybrid_mla_provider.",
      "megatron.bridge.models.mamba.",
      "megatron.bridge.models.mla_provider.",
      "megatron.core.models.hybrid.hybrid_layer_specs.",
      "megatron.training.models.hybrid.",
      "megatron.core.models.gpt.experimental_attention_variant_module_specs.",
      "megatron.core.models.gpt.gpt_layer_specs.",
      "megatron.core.transformer.spec_utils.ModuleSpec",
      "megatron.core.transformer.transformer_block.TransformerBlockSubmodules",
      "megatron.training.models.gpt.",
      "reloom.megatron."};
  return std::ranges::any_of(kShared, [&](const char* start) { return name.starts_with(start); });
}

bool is_code_of(const Family& family, std::string_view name) {
  return std::ranges::any_of(words_of(family.megatron.code),
                             [&](std::string_view start) { return name.starts_with(start); });
}

int64_t padded_vocab(const Json& fields) {
  const auto size = [&](const char* field, int64_t otherwise) {
    const int64_t value = optional_value<int64_t>(fields, field).value_or(otherwise);
    if (value < 1) fail("{} should be positive, not {}", field, value);
    return value;
  };
  const int64_t multiple =
      checked_mul(size("make_vocab_size_divisible_by", 128), size("tensor_model_parallel_size", 1));
  return checked_mul(ceil_div(size("vocab_size", 0), multiple), multiple);
}

Json fields_of_run_config(const Json& run) {
  const Json* model = find_value(run, "model");
  if (model == nullptr || !model->is_object()) fail("there is no `model:` section");
  // A builder's config, unlike a provider, keeps TransformerConfig's fields apart.
  const Json* transformer = find_value(*model, "transformer");
  Json fields = transformer != nullptr && transformer->is_object() ? *transformer : Json::object();
  fields.erase("_target_");
  const Json inner = fields;
  fields.update(*model);
  // Latent attention takes its own, and the outer one may have kept its default.
  if (is_on(inner, "multi_latent_attention") && inner.contains("rotary_base")) {
    fields["rotary_base"] = inner["rotary_base"];
  }
  fill_from(fields, "peft", find_value(run, "peft"));

  const std::string writer = optional_value<std::string>(run, "_target_").value_or("");
  if (writer.starts_with("megatron.bridge.")) {
    fields.erase("moe_mlp_glu_interleave_size");  // Bridge saves all gate rows first regardless.
  }
  if (is_on(fields, "should_pad_vocab")) {
    if (find_value(fields, "vocab_size") != nullptr)
      fields["padded_vocab_size"] = padded_vocab(fields);
  } else if (writer.starts_with("megatron.training.")) {
    // Megatron-LM records the padded size here.
    fill_from(fields, "padded_vocab_size", find_value(fields, "vocab_size"));
    fields.erase("vocab_size");
    if (const Json* tokenizer = find_value(run, "tokenizer")) {
      fill_from(fields, "vocab_size", find_value(*tokenizer, "vocab_size"));
    }
  }
  return fields;
}

}  // namespace

StatedSettings settings_from_args(const Json& args, std::string origin) {
  Json fields = in_context(origin, [&] { return fields_of_args(args); });
  return {std::move(origin), std::move(fields)};
}

StatedSettings settings_from_run_config(std::string_view yaml, std::string origin) {
  Json fields = in_context(origin, [&] { return fields_of_run_config(parse_yaml(yaml)); });
  return {std::move(origin), std::move(fields)};
}

StatedSettings settings_from_fields(const Json& fields, std::string origin) {
  Json respelled = in_context(origin, [&] { return fields_of_run_config({{"model", fields}}); });
  return {std::move(origin), std::move(respelled)};
}

std::vector<const Family*> families_named_by_code(const std::vector<StatedSettings>& trainer) {
  std::vector<const Family*> named;
  for (const Family& family : families().subspan(guessable_families().size())) {
    const auto names_it = [&](const StatedSettings& source) {
      const auto names = in_context(source.origin, [&] { return code_in(source.values); });
      return std::ranges::any_of(names, [&](const auto& entry) {
        if (!is_code_of(family, entry.second)) return false;
        // Code that builds many families names only one whose own switches are on.
        return !is_shared_code(entry.second) ||
               in_context(source.origin, [&] { return has_own_switches(source.values, family); });
      });
    };
    if (std::ranges::any_of(trainer, names_it)) named.push_back(&family);
  }
  return named;
}

void refuse_foreign_code(const Json& fields, const Family* family) {
  for (const auto& entry : code_in(fields)) {
    const std::string& name = entry.second;
    // The guessable families' code does nothing that their fields do not show.
    const bool known =
        is_shared_code(name) ||
        std::ranges::any_of(guessable_families(),
                            [&](const Family& each) { return is_code_of(each, name); }) ||
        (family != nullptr && is_code_of(*family, name));
    if (!known) refuse_field(entry.first, name, "code that Reloom does not know in this family");
  }
}

}  // namespace reloom

#include "layouts/megatron/launch.h"

#include <cmath>
#include <optional>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "layouts/megatron/facts.h"
#include "layouts/megatron/layout.h"
#include "layouts/megatron/model_fields.h"

namespace reloom {
namespace {

using Scaling = Rope::Scaling;

bool layers_differ(const Architecture& model) {
  return model.any_layer(&LayerRole::moe) && !model.every_layer(&LayerRole::moe);
}

void check_biases(const Architecture& model) {
  const bool all = model.output_bias;
  if (model.mlp_bias != all || (all && !model.qkv_bias) ||
      (model.any_layer(&LayerRole::moe) && model.router_bias != all)) {
    fail(
        "Megatron cannot hold this model's biases: it has them on q, k and v alone, or on every "
        "linear layer, but attention_bias is {} and mlp_bias is {}",
        model.output_bias, model.mlp_bias);
  }
}

void check_whole(std::string_view setting, double value, std::string_view flag) {
  constexpr double kLargestExact = 0x1p53;
  if (value != std::floor(value) || std::abs(value) > kLargestExact) {
    fail("{} is {}, but Megatron-LM's {} takes only integers; --to megatron-bridge can hold it",
         setting, value, flag);
  }
}

void check_rope(const Rope& rope, MegatronFlavor flavor) {
  if (rope.scaling == Scaling::kLlama3 &&
      (rope.low_freq_factor != 1 || rope.high_freq_factor != 4 ||
       rope.original_positions != 8192)) {
    fail(
        "Megatron's Llama 3 rope_scaling is fixed at low_freq_factor 1, high_freq_factor 4 and "
        "original_max_position_embeddings 8192, but this model has {}, {} and {}",
        rope.low_freq_factor, rope.high_freq_factor, rope.original_positions);
  }
  if (rope.scaling == Scaling::kYarn && rope.factor <= 1 && rope.magnitude() != 1) {
    fail("Megatron cannot apply a rope_scaling.attention_factor of {} when the factor is {}",
         rope.magnitude(), rope.factor);
  }
  if (flavor == MegatronFlavor::kBridge) return;
  check_whole("rope_theta", rope.theta, "--rotary-base");
  if (rope.scaling == Scaling::kLinear) {
    check_whole("rope_scaling.factor", rope.factor, "--rotary-seq-len-interpolation-factor");
  }
}

void check_latent(const Architecture& model) {
  if (!model.interleaved_rotary) {
    fail("Megatron's latent attention always rotates neighbours, but rope_interleave is false");
  }
  if (model.rope.scaling == Scaling::kYarn && !model.rope.truncate) {
    fail("Megatron's latent attention always truncates, but rope_scaling.truncate is false");
  }
}

void check_sigmoid_router(const Architecture& model) {
  if (model.normalize_top_k != (model.experts_per_token > 1)) {
    fail(
        "Megatron normalises a sigmoid router's weights exactly when it chooses several experts, "
        "but norm_topk_prob is {} and num_experts_per_tok is {}",
        model.normalize_top_k, model.experts_per_token);
  }
  const std::int64_t best = model.experts_per_token / model.groups_per_token;
  if (model.groups_per_token < model.expert_groups && best != 2) {
    fail(
        "Megatron would rank a group by its best {} experts (num_experts_per_tok / topk_group), "
        "but this model ranks it by its best 2",
        best);
  }
}

// Writes the fields of a model config as Megatron-LM's flags.
class Flags {
 public:
  explicit Flags(Json fields) : fields_(std::move(fields)) {}

  void add(std::string word) { words_.push_back(std::move(word)); }

  // The flag with the field's value, if the model has that field.
  void value(const char* flag, const char* field) {
    const Json* found = find_value(fields_, field);
    if (found == nullptr) return;
    add(flag);
    if (found->is_string()) {
      add(found->get<std::string>());
    } else if (found->is_number_float()) {
      add(fmt::format("{}", found->get<double>()));  // Whole numbers have no point.
    } else {
      add(found->dump());
    }
  }

  [[nodiscard]] bool has(const char* field, const Json& wanted) const {
    const Json* found = find_value(fields_, field);
    return found != nullptr && *found == wanted;
  }

  // The bare flag, if the field has this value.
  void when(const char* flag, const char* field, const Json& wanted) {
    if (has(field, wanted)) add(flag);
  }

  std::vector<std::string> take() { return std::move(words_); }

 private:
  Json fields_;
  std::vector<std::string> words_;
};

void add_rope_flags(Flags& flags) {
  flags.value("--position-embedding-type", "position_embedding_type");
  flags.value("--rotary-base", "rotary_base");
  flags.value("--rotary-percent", "rotary_percent");
  flags.value("--rotary-seq-len-interpolation-factor", "seq_len_interpolation_factor");
  flags.when("--use-rope-scaling", "rope_scaling", true);
  flags.value("--rope-scaling-factor", "rope_scaling_factor");
}

void add_yarn_flags(Flags& flags) {
  flags.value("--rotary-scaling-factor", "yarn_rotary_scaling_factor");
  flags.value("--yarn-original-max-position-embeddings", "yarn_original_max_position_embeddings");
  flags.value("--yarn-beta-fast", "yarn_beta_fast");
  flags.value("--yarn-beta-slow", "yarn_beta_slow");
  flags.when("--yarn-correction-range-round-to-int", "yarn_correction_range_round_to_int", true);
  flags.when("--no-yarn-correction-range-round-to-int", "yarn_correction_range_round_to_int",
             false);
  flags.value("--mscale", "yarn_mscale");
  flags.value("--mscale-all-dim", "yarn_mscale_all_dim");
}

void add_latent_flags(Flags& flags) {
  flags.add("--multi-latent-attention");
  flags.value("--q-lora-rank", "q_lora_rank");
  flags.value("--kv-lora-rank", "kv_lora_rank");
  flags.value("--qk-head-dim", "qk_head_dim");
  flags.value("--qk-pos-emb-head-dim", "qk_pos_emb_head_dim");
  flags.value("--v-head-dim", "v_head_dim");
  flags.value("--rope-type", "rope_type");
  flags.value("--rotary-scaling-factor", "rotary_scaling_factor");
  // Older versions lack the flag, and have this value.
  if (!flags.has("original_max_position_embeddings", 4096)) {
    flags.value("--original-max-position-embeddings", "original_max_position_embeddings");
  }
  flags.value("--mscale", "mscale");
  flags.value("--mscale-all-dim", "mscale_all_dim");
  flags.add("--no-rope-fusion");
}

void add_expert_flags(Flags& flags) {
  flags.value("--num-experts", "num_moe_experts");
  flags.value("--moe-ffn-hidden-size", "moe_ffn_hidden_size");
  flags.value("--moe-router-topk", "moe_router_topk");
  flags.when("--moe-router-pre-softmax", "moe_router_pre_softmax", true);
  flags.value("--moe-router-score-function", "moe_router_score_function");
  flags.when("--moe-router-enable-expert-bias", "moe_router_enable_expert_bias", true);
  flags.value("--moe-router-topk-scaling-factor", "moe_router_topk_scaling_factor");
  flags.value("--moe-router-num-groups", "moe_router_num_groups");
  flags.value("--moe-router-group-topk", "moe_router_group_topk");
  flags.value("--moe-router-dtype", "moe_router_dtype");
  flags.value("--moe-shared-expert-intermediate-size", "moe_shared_expert_intermediate_size");
  flags.value("--moe-layer-freq", "moe_layer_freq");
}

bool has_other_latent_eps(const Architecture& model) {
  return model.latent && !same_fact(model.norm_eps, LatentAttention::kNormEps);
}

// What Megatron-LM 0.21 has no flag for. Its --attention-latent-norm-epsilon reaches DeepSeek-V4's
// attention alone.
std::vector<std::string> beyond_flags(const Architecture& model) {
  std::vector<std::string> settings;
  if (!model.latent) return settings;
  const Rope& rope = model.rope;
  if (const Rope usual; rope.scaling == Scaling::kYarn &&
                        (rope.beta_fast != usual.beta_fast || rope.beta_slow != usual.beta_slow)) {
    settings.push_back(
        fmt::format("YaRN's beta_fast of {} and beta_slow of {}", rope.beta_fast, rope.beta_slow));
  }
  if (has_other_latent_eps(model)) {
    settings.push_back(fmt::format("an epsilon of {} in the latent norms beside {} in the others",
                                   LatentAttention::kNormEps, model.norm_eps));
  }
  if (model.latent->query_rank == 0) settings.emplace_back("queries with no norm or q_lora_rank");
  return settings;
}

// slime ignores flags that its older Megatron lacks, and its provider passes on no RoPE factor.
bool slime_needs_provider(const Architecture& model) {
  const Rope& rope = model.rope;
  const bool scaled_as_by_default =
      (rope.scaling == Scaling::kLlama3 && rope.factor == 8) ||
      (rope.scaling == Scaling::kYarn && model.latent && rope.original_positions == 4096);
  return !beyond_flags(model).empty() || model.sinks ||
         (rope.scaling != Scaling::kNone && !scaled_as_by_default);
}

std::optional<std::string> why_no_flags(const Architecture& model, const MegatronLaunch& launch) {
  const std::vector<std::string> settings = beyond_flags(model);
  if (settings.empty() || launch.flavor == MegatronFlavor::kSlime) return std::nullopt;
  return fmt::format(
      "no launch flags would build this model: Megatron-LM has none for {}. --to megatron-bridge "
      "writes a run_config.yaml that builds it, and --to slime gives flags with a model provider",
      join(settings, ", or for "));
}

void add_rope_notes(const Rope& rope, std::vector<std::string>& notes) {
  if (rope.scaling == Scaling::kYarn) {
    notes.emplace_back("YaRN needs a Megatron-LM that has the --yarn-* flags, such as 0.21");
  }
  if (rope.scaling == Scaling::kLinear || (rope.scaling == Scaling::kLlama3 && rope.factor != 8)) {
    notes.emplace_back(
        "these flags are for Megatron-LM 0.21. With another model provider, see that it passes the "
        "rope_scaling factor to GPTModel: that of 0.15 does not");
  }
}

}  // namespace

LayerKeys default_layer_keys(const Architecture& architecture, MegatronFlavor flavor) {
  const bool listed = flavor == MegatronFlavor::kSlime && architecture.any_layer(&LayerRole::moe);
  return listed || layers_differ(architecture) ? LayerKeys::kPerLayer : LayerKeys::kStacked;
}

void check_megatron_can_run(const Architecture& architecture, const MegatronLaunch& launch) {
  check_biases(architecture);
  check_rope(architecture.rope, launch.flavor);
  if (architecture.latent) check_latent(architecture);
  if (architecture.sigmoid_router && architecture.any_layer(&LayerRole::moe)) {
    check_sigmoid_router(architecture);
  }
  if (architecture.mtp_layers > 0 && !architecture.layers.back().moe) {
    fail(
        "Megatron builds multi-token prediction like the last layer, which in this model is dense");
  }
  if (launch.layer_keys == LayerKeys::kSingleton) fail("singleton keys can only be read");
  if (launch.layer_keys == LayerKeys::kStacked && layers_differ(architecture)) {
    fail("dense and MoE layers cannot be stacked in one tensor; use --layer-keys per-layer");
  }
  if (const LayerKeys wanted = default_layer_keys(architecture, launch.flavor);
      launch.flavor == MegatronFlavor::kSlime && launch.layer_keys != wanted) {
    fail(
        "slime's scripts ask for {} keys in this model. It would skip {} ones without an error and "
        "train on random layers; leave out --layer-keys",
        name_of(wanted), name_of(launch.layer_keys));
  }
}

void check_has_flags(const Architecture& architecture, const MegatronLaunch& launch) {
  check_megatron_can_run(architecture, launch);
  if (const auto reason = why_no_flags(architecture, launch)) throw_error(*reason);
}

bool needs_reloom_spec(const Architecture& architecture) {
  return has_other_latent_eps(architecture) ||
         (architecture.latent && architecture.latent->query_rank == 0);
}

std::vector<std::string> megatron_flags(const Architecture& architecture,
                                        const MegatronLaunch& launch) {
  check_megatron_can_run(architecture, launch);
  if (why_no_flags(architecture, launch)) return {};
  const bool provided =
      launch.flavor == MegatronFlavor::kSlime && slime_needs_provider(architecture);
  Json fields = megatron_model_fields(architecture, launch);
  // slime's Megatron rejects "yarn". The provider sets it, and the rest of YaRN, from the config.
  if (provided) fields["position_embedding_type"] = "rope";
  const bool has_yarn_flags = fields["position_embedding_type"] == "yarn";
  Flags flags(std::move(fields));
  flags.value("--num-layers", "num_layers");
  flags.value("--hidden-size", "hidden_size");
  flags.value("--ffn-hidden-size", "ffn_hidden_size");
  flags.value("--num-attention-heads", "num_attention_heads");
  if (architecture.latent) {
    add_latent_flags(flags);
  } else {
    flags.add("--group-query-attention");
    flags.value("--num-query-groups", "num_query_groups");
  }
  flags.value("--kv-channels", "kv_channels");
  flags.value("--max-position-embeddings", "seq_length");
  flags.value("--vocab-size", "vocab_size");
  // Megatron-LM would size the embedding by the tokenizer, which is often smaller, and crop it.
  // slime pads --vocab-size itself.
  if (launch.flavor != MegatronFlavor::kSlime) flags.value("--padded-vocab-size", "vocab_size");
  flags.when("--untie-embeddings-and-output-weights", "share_embeddings_and_output_weights", false);
  flags.value("--normalization", "normalization");
  flags.value("--norm-epsilon", "layernorm_epsilon");
  flags.when("--disable-bias-linear", "add_bias_linear", false);
  flags.when("--add-qkv-bias", "add_qkv_bias", true);
  flags.when("--qk-layernorm", "qk_layernorm", true);
  flags.value("--softmax-type", "softmax_type");
  if (architecture.any_layer(&LayerRole::sliding)) {
    flags.add("--window-size");
    flags.add(fmt::format("{},0", architecture.window - 1));
  }
  flags.value("--window-attn-skip-freq", "window_attn_skip_freq");
  add_rope_flags(flags);
  if (has_yarn_flags) add_yarn_flags(flags);
  if (architecture.activation == Activation::kClampedSwiGlu) {
    flags.add("--quick-geglu");
    flags.value("--glu-linear-offset", "glu_linear_offset");
    flags.value("--activation-func-clamp-value", "activation_func_clamp_value");
  } else {
    flags.add("--swiglu");
  }
  add_expert_flags(flags);
  flags.value("--mtp-num-layers", "mtp_num_layers");
  flags.when("--no-bias-dropout-fusion", "bias_dropout_fusion", false);
  // The fused quick GeGLU clamps before it adds the bias, and some fused RoPE drops YaRN's scale.
  flags.when("--no-bias-gelu-fusion", "glu_linear_offset", 1.0);
  flags.when("--no-rope-fusion", "position_embedding_type", "yarn");
  flags.value("--hidden-dropout", "hidden_dropout");
  flags.value("--attention-dropout", "attention_dropout");
  flags.when("--bf16", "bf16", true);
  flags.when("--fp16", "fp16", true);
  if (provided) {
    flags.add("--custom-model-provider-path");
    flags.add("reloom.slime.model_provider");
  }
  return flags.take();
}

std::vector<std::string> megatron_launch_notes(const Architecture& architecture,
                                               const MegatronLaunch& launch) {
  std::vector<std::string> notes;
  const bool slime = launch.flavor == MegatronFlavor::kSlime;
  const bool bridge = launch.flavor == MegatronFlavor::kBridge;
  if (!slime && architecture.vocab % 8 != 0) {
    notes.push_back(fmt::format(
        "the vocabulary of {} is not padded: under a tensor parallel size that does not divide "
        "it, {}; Megatron fills the new rows with zeros",
        architecture.vocab, bridge ? "set should_pad_vocab" : "round --padded-vocab-size up"));
  }
  if (bridge && layers_differ(architecture) && !architecture.sigmoid_router) {
    notes.emplace_back(
        "Megatron-Bridge can load this mix of dense and MoE layers, but its own export has no "
        "names for the dense ones");
  }
  if (architecture.sigmoid_router && architecture.any_layer(&LayerRole::moe)) {
    notes.push_back(fmt::format(
        "Megatron moves the routers' correction bias at every step, by 1e-3 unless told otherwise "
        "and whatever the learning rate; to keep it as it is, set {} to 0",
        bridge ? "moe_router_bias_update_rate" : "--moe-router-bias-update-rate"));
  }
  if (architecture.mtp_vocabulary) {
    notes.emplace_back(
        "Megatron's multi-token prediction uses the model's embedding and head, as vLLM's does; "
        "the "
        "layer's own copies are stored beside it, and are not trained");
  }
  if (bridge && needs_reloom_spec(architecture)) {
    notes.emplace_back(
        "run_config.yaml names reloom.megatron.layer_spec, since Megatron's own would compute "
        "another attention. Before loading it, call register_allowed_target_prefix("
        "\"reloom.megatron.\") of megatron.bridge.utils.instantiate_utils");
  }
  if (slime || bridge) return notes;
  if (auto reason = why_no_flags(architecture, launch)) notes.push_back(std::move(*reason));
  if (!architecture.latent) add_rope_notes(architecture.rope, notes);
  return notes;
}

// There are no `args`: no loader needs them, and Megatron-LM would hold a run to their values.
Json megatron_common_state(const Architecture& /*architecture*/, const MegatronLaunch& /*launch*/) {
  return {{"checkpoint_version", 3.0},
          {"iteration", 0},
          {"content_metadata",
           {{"singleton_local_shards", false}, {"chained_optim_avoid_prefix", true}}}};
}

}  // namespace reloom

#include "models/families/nemotron_keys.h"
#include "models/modules/activation.h"
#include "models/modules/latent_experts.h"
#include "models/modules/mamba.h"
#include "models/modules/no_positions.h"

namespace reloom::family {
namespace {

std::array<Stem, kTowers> nemotron_stems(std::string_view layers) {
  return {{{.layers = layers}, {.layers = "mtp.layers.", .layer_a_module = true}}};
}

// What bears on training alone, as Megatron-Bridge takes it from a config.
void finish_nemotron(const Json& config, Json& model) {
  model["mamba_chunk_size"] = optional_value<int64_t>(config, "chunk_size").value_or(128);
  model["fp32_residual_connection"] = is_on(config, "residual_in_fp32");
  model["moe_shared_expert_overlap"] = config.value("moe_shared_expert_overlap", Json()) != false;
  if (!model.contains("mtp_num_layers")) return;
  // Recipes raise mtp_num_layers, to run one stored layer several times.
  model.update({{"mtp_hybrid_override_pattern", "*E"},
                {"mtp_use_repeated_layer", model["mtp_num_layers"] == 1},
                {"keep_mtp_spec_in_bf16", true},
                {"mtp_loss_scaling_factor", 0.3}});
}

}  // namespace

Family nemotron_h() {
  return {
      .model_type = "nemotron_h",
      .class_name = "NemotronHForCausalLM",
      .modules = {&modules::decoder(), &modules::mamba(), &modules::attention(),
                  &modules::no_positions(), &modules::mlp(), &modules::moe(),
                  &modules::latent_experts(), &modules::activation(), &modules::mtp()},
      .defaults = R"({
        "num_key_value_heads": 8, "max_position_embeddings": 4096, "layer_norm_epsilon": 1e-5,
        "intermediate_size": 21504, "num_experts_per_tok": 2, "norm_topk_prob": true,
        "routed_scaling_factor": 1, "n_group": 1, "topk_group": 1})",
      .config = {nemotron_keys()},
      .beyond = beyond_nemotron,
      // transformers has saved the embedding in the singular. The last names are Automodel's.
      .hf = {{"backbone.embeddings.* model.embeddings.* backbone.embedding.* model.embed_tokens.*",
              "embedding"},
             {"backbone.norm_f.* model.norm_f.* model.norm.*", "final_norm"},
             {"lm_head.*", "head"},
             {"norm.*", "attention.norm"},
             {"norm.*", "mlp.norm"},
             {"mixer.in_proj.*", "mamba.z mamba.x mamba.b mamba.c mamba.dt"},
             {"mixer.conv1d.*", "mamba.conv_x mamba.conv_b mamba.conv_c"},
             {"mixer.dt_bias mixer._fp32_params.dt_bias", "mamba.dt_bias"},
             {"mixer.A_log mixer._fp32_params.A_log", "mamba.a_log"},
             {"mixer.D mixer._fp32_params.D", "mamba.skip"},
             {"mixer.norm.*", "mamba.out_norm"},
             {"mixer.out_proj.*", "mamba.out"},
             {"mixer.q_proj.*", "attention.q"},
             {"mixer.k_proj.*", "attention.k"},
             {"mixer.v_proj.*", "attention.v"},
             {"mixer.o_proj.*", "attention.out"},
             {"mixer.up_proj.*", "mlp.up"},
             {"mixer.down_proj.*", "mlp.down"},
             {"mixer.gate.*", "router"},
             {"mixer.gate.e_score_correction_bias", "router.correction"},
             {"mixer.shared_experts.up_proj.*", "shared.up"},
             {"mixer.shared_experts.down_proj.*", "shared.down"},
             {"mixer.fc1_latent_proj.*", "latent.in"},
             {"mixer.fc2_latent_proj.*", "latent.out"},
             {"enorm.*", "mtp.embedding_norm"},
             {"hnorm.*", "mtp.hidden_norm"},
             {"eh_proj.*", "mtp.merge"},
             {"final_layernorm.*", "mtp.final_norm"}},
      .experts =
          {{ExpertForm::kSaved,
            {{"mixer.experts.{}.up_proj.*", "experts.up"},
             {"mixer.experts.{}.down_proj.*", "experts.down"}}},
           {ExpertForm::kInMemory,
            {{"mixer.experts.up_proj", "experts.up"},
             {"mixer.experts.down_proj", "experts.down"},
             {"model.embeddings.* backbone.embeddings.* backbone.embedding.*", "embedding"},
             {"model.norm_f.* backbone.norm_f.*", "final_norm"}},
            nemotron_stems("model.layers. backbone.layers.")},
           {ExpertForm::kAutomodel,
            {{.names = "mixer.experts.gate_and_up_projs",
              .parts = "experts.up",
              .transposed = true},
             {.names = "mixer.experts.down_projs", .parts = "experts.down", .transposed = true}}}},
      .stems = nemotron_stems("backbone.layers. model.layers."),
      .megatron = {.lacking_slime = "Reloom's flags for slime build only GPT models",
                   .hybrid = FamilyInMegatron::Hybrid::kOneModuleALayer,
                   .code = "megatron.bridge.models.hybrid. megatron.bridge.models.mamba. "
                           "megatron.bridge.models.nemotronh. megatron.training.models.hybrid.",
                   .provider = R"({"persist_layer_norm": true, "first_last_layers_bf16": true,
                     "attention_softmax_in_fp32": false, "masked_softmax_fusion": true,
                     "moe_router_load_balancing_type": "seq_aux_loss", "moe_aux_loss_coeff": 0.0001})",
                   .finish_run_config = finish_nemotron},
      .presets = nemotron_presets(),
  };
}

}  // namespace reloom::family

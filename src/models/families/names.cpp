#include "models/families/rows.h"

namespace reloom {

Places usual_names(Places own) {
  const Places usual = {
      {"model.embed_tokens.*", "embedding"},
      {"model.norm.*", "final_norm"},
      {"lm_head.*", "head"},
      {"input_layernorm.*", "attention.norm"},
      {"self_attn.q_proj.*", "attention.q"},
      {"self_attn.k_proj.*", "attention.k"},
      {"self_attn.v_proj.*", "attention.v"},
      {"self_attn.o_proj.*", "attention.out"},
      {"self_attn.q_norm.*", "attention.q_norm"},
      {"self_attn.k_norm.*", "attention.k_norm"},
      // The second is Automodel's, under Transformer Engine's attention.
      {"self_attn.sinks self_attn.attn_module.softmax_offset", "attention.sinks"},
      {"self_attn.q_a_proj.*", "attention.q_down"},
      {"self_attn.q_a_layernorm.*", "attention.q_down_norm"},
      {"self_attn.q_b_proj.*", "attention.q_up"},
      {"self_attn.kv_a_proj_with_mqa.*", "attention.kv_down"},
      {"self_attn.kv_a_layernorm.*", "attention.kv_down_norm"},
      {"self_attn.kv_b_proj.*", "attention.kv_up"},
      {"post_attention_layernorm.*", "mlp.norm"},
      {"mlp.gate_proj.*", "mlp.gate"},
      {"mlp.up_proj.*", "mlp.up"},
      {"mlp.down_proj.*", "mlp.down"},
      {"mlp.gate.*", "router"},
      {"mlp.gate.e_score_correction_bias", "router.correction"},
      {"mlp.shared_experts.gate_proj.*", "shared.gate"},
      {"mlp.shared_experts.up_proj.*", "shared.up"},
      {"mlp.shared_experts.down_proj.*", "shared.down"},
      {"embed_tokens.*", "mtp.embedding"},
      {"enorm.*", "mtp.embedding_norm"},
      {"hnorm.*", "mtp.hidden_norm"},
      {"eh_proj.*", "mtp.merge"},
      {"shared_head.norm.*", "mtp.final_norm"},
      {"shared_head.head.*", "mtp.head"},
  };
  own.insert(own.end(), usual.begin(), usual.end());
  return own;
}

Places wide_norm_places() {
  return {{"self_attention.q_layernorm.weight", "attention.q_norm", Split::kGroups, &kHeads},
          {"self_attention.k_layernorm.weight", "attention.k_norm", Split::kGroups, &kKvHeads}};
}

std::vector<ExpertRows> usual_experts() {
  return {
      {ExpertForm::kSaved,
       {{"mlp.experts.{}.gate_proj.*", "experts.gate"},
        {"mlp.experts.{}.up_proj.*", "experts.up"},
        {"mlp.experts.{}.down_proj.*", "experts.down"}}},
      {ExpertForm::kInMemory,
       {{"mlp.experts.gate_up_proj", "experts.gate experts.up"},
        {"mlp.experts.down_proj", "experts.down"}}},
      {ExpertForm::kAutomodel,
       {{.names = "mlp.experts.gate_and_up_projs",
         .parts = "experts.gate experts.up",
         .transposed = true},
        {.names = "mlp.experts.down_projs", .parts = "experts.down", .transposed = true}}},
  };
}

}  // namespace reloom

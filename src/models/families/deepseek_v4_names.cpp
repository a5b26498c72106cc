// DeepSeek-V4 is released under the names of its makers' own code. transformers holds it under
// others, and undoes only some of those when it saves: the further spellings here.

#include <algorithm>
#include <iterator>

#include "models/families/deepseek_v4.h"
#include "models/families/rows.h"

namespace reloom::family {
namespace {

Places held_deepseek_v4_names() {
  return usual_names({
      {"embed_tokens.*", "embedding"},
      {"norm.*", "final_norm"},
      {"/lm_head.*", "head"},
      {"hc_head.hc_fn", "last_mix"},
      {"hc_head.hc_base", "last_mix.base"},
      {"hc_head.hc_scale", "last_mix.read_scale"},
      {"attn_hc.fn", "attention.mix"},
      {"attn_hc.base", "attention.mix.base"},
      {"attn_hc.scale",
       "attention.mix.read_scale attention.mix.write_scale attention.mix.pair_scale"},
      {"ffn_hc.fn", "mlp.mix"},
      {"ffn_hc.base", "mlp.mix.base"},
      {"ffn_hc.scale", "mlp.mix.read_scale mlp.mix.write_scale mlp.mix.pair_scale"},
      {"self_attn.q_a_norm.*", "attention.q_down_norm"},
      {"self_attn.kv_proj.*", "attention.kv"},
      {"self_attn.kv_norm.*", "attention.kv_norm"},
      {"self_attn.o_a_proj.*", "attention.out_down"},
      {"self_attn.o_b_proj.*", "attention.out"},
      {"self_attn.compressor.kv_proj.*", "compressor.kv"},
      {"self_attn.compressor.gate_proj.*", "compressor.gate"},
      {"self_attn.compressor.position_bias", "compressor.positions"},
      {"self_attn.compressor.kv_norm.*", "compressor.norm"},
      {"self_attn.compressor.indexer.q_b_proj.*", "indexer.q"},
      {"self_attn.compressor.indexer.scorer.weights_proj.* "
       "self_attn.compressor.indexer.weights_proj.*",
       "indexer.weights"},
      {"self_attn.compressor.indexer.kv_proj.*", "indexer.kv"},
      {"self_attn.compressor.indexer.gate_proj.*", "indexer.gate"},
      {"self_attn.compressor.indexer.position_bias", "indexer.positions"},
      {"self_attn.compressor.indexer.kv_norm.*", "indexer.norm"},
      {"mlp.gate.tid2eid", "router.table"},
      {"mlp.experts.gate_up_proj", "experts.gate experts.up"},
      {"mlp.experts.down_proj", "experts.down"},
  });
}

// Automodel has transformers' names but for these, and multi-token prediction.
Places automodel_deepseek_v4_names() {
  Places names = {
      {"self_attn.wq_a.*", "attention.q_down"},
      {"self_attn.q_norm.*", "attention.q_down_norm"},
      {"self_attn.wq_b.*", "attention.q_up"},
      {"self_attn.wkv.*", "attention.kv"},
      {"self_attn.sinks_param.weight", "attention.sinks"},
      {"self_attn.wo_a.*", "attention.out_down"},
      {"self_attn.wo_b.*", "attention.out"},
      {"self_attn.compressor.wkv.*", "compressor.kv"},
      {"self_attn.compressor.wgate.*", "compressor.gate"},
      {"self_attn.compressor.ape_param.weight", "compressor.positions"},
      {"self_attn.compressor.indexer.wq_b.*", "indexer.q"},
      {"self_attn.compressor.indexer.wkv.*", "indexer.kv"},
      {"self_attn.compressor.indexer.wgate.*", "indexer.gate"},
      {"self_attn.compressor.indexer.ape_param.weight", "indexer.positions"},
      {"hc_head.hc_fn", "mtp.last_mix"},
      {"hc_head.hc_base", "mtp.last_mix.base"},
      {"hc_head.hc_scale", "mtp.last_mix.read_scale"},
      {"norm.*", "mtp.final_norm"},
  };
  std::ranges::copy(usual_experts().back().places, std::back_inserter(names));
  std::ranges::copy(held_deepseek_v4_names(), std::back_inserter(names));
  return names;
}

}  // namespace

Places deepseek_v4_names() {
  return {
      {"embed.* embed_tokens.*", "embedding"},
      {"norm.*", "final_norm"},
      {"head.* /lm_head.*", "head"},
      {"hc_head_fn hc_head.hc_fn", "last_mix"},
      {"hc_head_base hc_head.hc_base", "last_mix.base"},
      {"hc_head_scale hc_head.hc_scale", "last_mix.read_scale"},
      {"hc_attn_fn", "attention.mix"},
      {"hc_attn_base", "attention.mix.base"},
      {"hc_attn_scale",
       "attention.mix.read_scale attention.mix.write_scale attention.mix.pair_scale"},
      {"hc_ffn_fn", "mlp.mix"},
      {"hc_ffn_base", "mlp.mix.base"},
      {"hc_ffn_scale", "mlp.mix.read_scale mlp.mix.write_scale mlp.mix.pair_scale"},
      {"attn_norm.*", "attention.norm"},
      {"attn.wq_a.*", "attention.q_down"},
      {"attn.q_norm.*", "attention.q_down_norm"},
      {"attn.wq_b.*", "attention.q_up"},
      {"attn.wkv.*", "attention.kv"},
      {"attn.kv_norm.* attn.norm.*", "attention.kv_norm"},
      {"attn.attn_sink", "attention.sinks"},
      {"attn.wo_a.*", "attention.out_down"},
      {"attn.wo_b.*", "attention.out"},
      {"attn.compressor.wkv.*", "compressor.kv"},
      {"attn.compressor.wgate.*", "compressor.gate"},
      {"attn.compressor.ape", "compressor.positions"},
      {"attn.compressor.norm.*", "compressor.norm"},
      {"attn.indexer.wq_b.*", "indexer.q"},
      {"attn.indexer.weights_proj.* attn.indexer.scorer.weights_proj.*", "indexer.weights"},
      {"attn.indexer.compressor.wkv.*", "indexer.kv"},
      {"attn.indexer.compressor.wgate.*", "indexer.gate"},
      {"attn.indexer.compressor.ape", "indexer.positions"},
      {"attn.indexer.compressor.norm.*", "indexer.norm"},
      {"ffn_norm.*", "mlp.norm"},
      {"ffn.gate.weight", "router"},
      {"ffn.gate.bias", "router.correction"},
      {"ffn.gate.tid2eid", "router.table"},
      {"ffn.shared_experts.w1.*", "shared.gate"},
      {"ffn.shared_experts.w3.*", "shared.up"},
      {"ffn.shared_experts.w2.*", "shared.down"},
      {"enorm.*", "mtp.embedding_norm"},
      {"hnorm.*", "mtp.hidden_norm"},
      {"e_proj.*", "mtp.from_embedding"},
      {"h_proj.*", "mtp.from_hidden"},
      {"hc_head_fn", "mtp.last_mix"},
      {"hc_head_base", "mtp.last_mix.base"},
      {"hc_head_scale", "mtp.last_mix.read_scale"},
      {"norm.*", "mtp.final_norm"},
  };
}

std::vector<ExpertRows> deepseek_v4_experts() {
  Places held = held_deepseek_v4_names();
  // transformers has no multi-token prediction, so it has no names for that.
  std::erase_if(held, [](const Place& place) { return place.parts.starts_with("mtp."); });
  return {
      {ExpertForm::kSaved,
       {{"ffn.experts.{}.w1.*", "experts.gate"},
        {"ffn.experts.{}.w3.*", "experts.up"},
        {"ffn.experts.{}.w2.*", "experts.down"}}},
      {ExpertForm::kInMemory, std::move(held),
       std::array<Stem, kTowers>{{{.layers = "layers.", .root = "model."}, {.layers = "mtp."}}}},
      {ExpertForm::kAutomodel, automodel_deepseek_v4_names(),
       std::array<Stem, kTowers>{
           {{.layers = "layers.", .root = "model."}, {.layers = "mtp.layers."}}}}};
}

}  // namespace reloom::family

// GLM-4.7-Flash, and the two families that add an indexer to its attention: GLM-5 and
// DeepSeek-V3.2.

#include "base/error.h"
#include "models/config.h"
#include "models/families/deepseek.h"
#include "models/modules/indexer.h"

namespace reloom::family {
namespace {

constexpr std::string_view kReleasedGlm5 = R"({
  "num_hidden_layers": 78, "vocab_size": 154880, "hidden_size": 6144, "intermediate_size": 12288,
  "moe_intermediate_size": 2048, "n_routed_experts": 256, "num_attention_heads": 64,
  "q_lora_rank": 2048, "kv_lora_rank": 512, "v_head_dim": 256, "qk_nope_head_dim": 192,
  "qk_rope_head_dim": 64, "rope_theta": 1e6, "num_nextn_predict_layers": 1})";

// The spellings that engines read.
PerLayer scheduled_indexers(const Json& config, const Settings& s) {
  constexpr std::string_view kPattern = "index_topk_pattern";
  const Json* pattern = find_value(config, kPattern);
  if (pattern != nullptr && pattern->is_string()) {
    Json letters = Json::array();
    for (const char letter : pattern->get<std::string>()) letters.push_back(std::string(1, letter));
    return read_layer_words({{kPattern, letters}}, kPattern, "F S", s).value_or(PerLayer());
  }
  if (const auto listed = read_layer_words(config, kPattern, "full shared", s)) return *listed;
  const auto count = [&](std::string_view name, int64_t usual) {
    return find_value(config, name) == nullptr ? usual : read_count(config, name);
  };
  return IndexerSchedule{std::max<int64_t>(count("index_topk_freq", 1), 1),
                         count("index_skip_topk_offset", 2)}
      .shared(s[kLayers]);
}

void read_shared_indexers(const Json& config, Settings& s) {
  const auto listed = read_layer_words(config, "indexer_types", "full shared", s);
  s.set(kSharedIndexers, listed ? *listed : scheduled_indexers(config, s));
}

void write_shared_indexers(const Settings& s, Json& config) {
  const PerLayer shared = s[kSharedIndexers];
  config["indexer_types"] = layer_words(shared, "full shared");
  if (find_value(config, "index_topk_pattern") == nullptr &&
      scheduled_indexers(config, s) == shared) {
    return;
  }
  config.erase("index_topk_freq");
  config.erase("index_skip_topk_offset");
  std::string letters;
  for (const int64_t is_shared : shared) letters += is_shared == 1 ? 'S' : 'F';
  config["index_topk_pattern"] = letters;
}

// transformers rotates one way in each family, whatever the two keys say, and engines obey them.
ConfigRow sparse_keys(bool interleaved) {
  return all_of({latent_keys(only(kInterleavedRotary.name, "true", true)),
                 fixed(kInterleavedRotary, true),
                 fixed(kTrainsWithOneEps, true),
                 only(kInterleavedIndex.name, interleaved ? "true" : "false", interleaved),
                 fixed(kInterleavedIndex, interleaved),
                 fixed(kSparseVariant, std::string("dsa")),
                 key(kIndexHeads),
                 key(kIndexDim),
                 key(kIndexTopK),
                 only("mlp_bias", "false"),
                 // It has one possible entry, whose name depends on the version of transformers.
                 {{}, [](const Settings&, Json& config) { config.erase("layer_types"); }}});
}

}  // namespace

Family glm4_moe_lite() {
  return {
      .model_type = "glm4_moe_lite",
      .class_name = "Glm4MoeLiteForCausalLM",
      .modules = {&modules::decoder(), &modules::latent_attention(), &modules::rope(),
                  &modules::mlp(), &modules::moe(), &modules::mtp()},
      .defaults = R"({
        "max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "first_k_dense_replace": 1,
        "n_shared_experts": 1, "num_experts_per_tok": 4, "norm_topk_prob": true,
        "routed_scaling_factor": 1.8, "n_group": 1, "topk_group": 1, "rope_interleave": true})",
      .config = {latent_keys(key(kInterleavedRotary)), fixed(kTrainsWithOneEps, true),
                 expert_keys(false), mlp_layer_types()},
      .hf = usual_names(),
      .experts = usual_experts(),
      .megatron = {.provider = R"({
        "moe_router_bias_update_rate": 0, "moe_router_load_balancing_type": "seq_aux_loss",
        "moe_aux_loss_coeff": 0.001, "moe_router_pre_softmax": true, "mtp_loss_scaling_factor": 0.3,
        "moe_shared_expert_overlap": true, "bias_activation_fusion": true,
        "bias_dropout_fusion": true, "persist_layer_norm": true})"},
      .presets = {{"glm-4.7-flash", kReleasedGlm5, R"({
                     "num_hidden_layers": 47, "hidden_size": 2048, "intermediate_size": 10240,
                     "moe_intermediate_size": 1536, "n_routed_experts": 64,
                     "num_attention_heads": 20, "q_lora_rank": 768})"},
                  {"tiny-glm-4.7-flash", kTinyLatent,
                   R"({"rope_scaling": null, "num_nextn_predict_layers": 1})"}},
  };
}

Family glm_moe_dsa() {
  return {
      .model_type = "glm_moe_dsa",
      .class_name = "GlmMoeDsaForCausalLM",
      .modules = {&modules::decoder(), &modules::latent_attention(), &modules::indexer(),
                  &modules::rope(), &modules::mlp(), &modules::moe(), &modules::mtp()},
      .defaults = R"({
        "max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "first_k_dense_replace": 3,
        "n_shared_experts": 1, "num_experts_per_tok": 8, "norm_topk_prob": true,
        "routed_scaling_factor": 2.5, "n_group": 1, "topk_group": 1, "rope_interleave": true,
        "index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048})",
      .config = {sparse_keys(true), fixed(kMtpReleasedBare, true),
                 ConfigRow{read_shared_indexers, write_shared_indexers},
                 expert_keys(true, "n_routed_experts num_local_experts num_experts"),
                 mlp_layer_types()},
      .hf = usual_names({{"self_attn.indexer.wq_b.*", "indexer.q"},
                         {"self_attn.indexer.wk.*", "indexer.k"},
                         {"self_attn.indexer.k_norm.*", "indexer.k_norm"},
                         {"self_attn.indexer.weights_proj.*", "indexer.weights"}}),
      .experts = usual_experts(),
      .megatron =
          {.lacking_slime = "it builds the indexer from a spec of its own, under other keys",
           .hybrid = FamilyInMegatron::Hybrid::kDoubled,
           .code = "megatron.bridge.models.glm_moe_dsa. megatron.core.models.gpt."
                   "experimental_attention_variant_module_specs. megatron.training.models.hybrid.",
           .provider = R"({
                     "moe_router_bias_update_rate": 0, "moe_router_pre_softmax": true,
                     "moe_router_load_balancing_type": "seq_aux_loss",
                     "moe_shared_expert_overlap": true, "attention_softmax_in_fp32": false})"},
      .presets = {{"glm-5.1", kReleasedGlm5, "{}"},
                  {"glm-5.2", kReleasedGlm5, R"({
                     "max_position_embeddings": 1048576, "rope_theta": 8e6, "index_topk_freq": 4,
                     "index_skip_topk_offset": 3})"},
                  {"tiny-glm-5", kTinyLatent, R"({
                     "rope_scaling": null, "index_n_heads": 24, "index_head_dim": 16,
                     "index_topk": 12, "index_topk_freq": 2, "num_nextn_predict_layers": 1})"}},
  };
}

Family deepseek_v32() {
  Family deepseek = glm_moe_dsa();
  deepseek.model_type = "deepseek_v32";
  deepseek.class_name = "DeepseekV32ForCausalLM";
  deepseek.defaults = R"({
    "max_position_embeddings": 163840, "rms_norm_eps": 1e-6, "first_k_dense_replace": 3,
    "n_shared_experts": 1, "num_experts_per_tok": 8, "norm_topk_prob": true,
    "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4, "rope_interleave": true,
    "index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048})";
  // transformers runs every layer's indexer, and engines would skip some.
  const auto unshared = [](const Json& config, Settings& s) {
    s.set(kSharedIndexers, in_every_layer(s, 0));
    if (const PerLayer shared = scheduled_indexers(config, s); shared != s[kSharedIndexers]) {
      s.foreign["index_topk_pattern"] = foreign_text(layer_words(shared, "full shared"));
    }
  };
  deepseek.config = {sparse_keys(false),
                     {unshared},
                     expert_keys(true, "n_routed_experts num_local_experts num_experts"),
                     mlp_layer_types()};
  deepseek.presets = {{"deepseek-v3.2", kReleasedLatent, R"({
                         "vocab_size": 129280, "num_attention_heads": 128, "n_routed_experts": 256,
                         "num_nextn_predict_layers": 1,
                         "rope_scaling": {"rope_type": "yarn", "factor": 40, "mscale": 1,
                           "mscale_all_dim": 1, "original_max_position_embeddings": 4096}})"},
                      {"tiny-deepseek-v3.2", kTinyLatent, R"({
                         "n_group": 3, "topk_group": 2, "index_n_heads": 24, "index_head_dim": 16,
                         "index_topk": 12, "num_nextn_predict_layers": 1})"}};
  return deepseek;
}

}  // namespace reloom::family

#include "models/modules/compressed_attention.h"

#include <algorithm>

#include "base/made_once.h"
#include "models/builder.h"
#include "models/launch.h"
#include "models/modules/mtp.h"
#include "models/modules/rope.h"

namespace reloom {
namespace {

using Row = SettingRow;

// Megatron's, by Compression. The last leaves it to csa_compress_ratios.
constexpr std::string_view kCompressionSymbols = "WCHD";

bool has_sparse_groups(const Settings& s) { return s.any(kCompression, kSparseGroups); }
bool has_long_groups(const Settings& s) { return s.any(kCompression, kLongGroups); }

Rotated last_of_head(const Settings& s, int64_t head) {
  return {head, head - s[kRotatedDim], s[kRotatedDim]};
}

// They are added to logits, and start at zero.
void add_f32_offsets(ModelBuilder& model, std::string_view name, const Dims& shape) {
  Parameter& offsets = model.tensor(name, shape, Use::kVector);
  offsets.keep_f32 = true;
  offsets.may_be_zero = true;
}

// Where groups overlap, a token has one vector for the next group and then one for its own.
void build_compressor(const Settings& s, ModelBuilder& model, const std::string& name,
                      int64_t size) {
  const int64_t width = s.at(kCompression, model.layer()) == kSparseGroups ? 2 * size : size;
  model.matrix(name + ".kv", width, s[kHidden], {Use::kMatrix});
  model.matrix(name + ".gate", width, s[kHidden], {Use::kMatrix});
  add_f32_offsets(model, name + ".positions", {compression_rate(s, model.layer()), width});
  model.norm(name + ".norm", size);
}

void build_compressed(const Settings& s, ModelBuilder& model) {
  const int64_t hidden = s[kHidden];
  const int64_t head = s[kValueDim];
  const int64_t narrowed = s[kOutputGroups] * s[kOutputRank];
  model.norm("attention.norm", hidden);
  model.matrix("attention.q_down", s[kQueryRank], hidden);
  model.norm("attention.q_down_norm", s[kQueryRank]);
  model.matrix("attention.q_up", s[kHeads] * head, s[kQueryRank],
               {.rotated = last_of_head(s, head)});
  model.matrix("attention.kv", head, hidden, {.rotated = last_of_head(s, head)});
  model.norm("attention.kv_norm", head).rotated = last_of_head(s, head);
  add_f32_offsets(model, "attention.sinks", {s[kHeads]});
  const int64_t kind = s.at(kCompression, model.layer());
  if (kind != kWindowOnly) build_compressor(s, model, "compressor", head);
  if (kind == kSparseGroups) {
    model.matrix("indexer.q", s[kIndexHeads] * s[kIndexDim], s[kQueryRank],
                 {.rotated = last_of_head(s, s[kIndexDim])});
    model.matrix("indexer.weights", s[kIndexHeads], hidden, {Use::kMatrix});
    build_compressor(s, model, "indexer", s[kIndexDim]);
  }
  model.matrix("attention.out_down", narrowed, s[kHeads] * head / s[kOutputGroups]);
  model.matrix("attention.out", hidden, narrowed);
}

void check_compressed(const Settings& s) {
  if (s[kRotatedDim] % 2 != 0 || s[kRotatedDim] > s[kValueDim]) {
    fail("{} of a head's {} values are rotated, but rotary embeddings need an even number of them",
         s[kRotatedDim], s[kValueDim]);
  }
  if (s[kHeads] * s[kValueDim] % s[kOutputGroups] != 0) {
    fail("{} heads of {} values do not make 'o_groups' ({}) equal groups", s[kHeads], s[kValueDim],
         s[kOutputGroups]);
  }
  if (has_sparse_groups(s)) check_index_heads(s);
  check_total(s, s[kHeads], "heads");
}

// A hybrid model's symbols decide, and otherwise the list does.
void read_compression(const Json& fields, Settings& stated) {
  const Json* ratios = find_value(fields, "csa_compress_ratios");
  const Json* symbols = find_value(fields, "layer_symbols");
  PerLayer kinds(static_cast<size_t>(stated[kLayers]));
  for (size_t layer = 0; layer < kinds.size(); ++layer) {
    const size_t at = symbols == nullptr ? layer : 2 * layer;
    size_t kind = kCompressionSymbols.find(
        symbols == nullptr ? 'D' : symbols->at(layer).get<std::string>()[0]);
    if (kind > kLongGroups) {
      if (ratios == nullptr || !ratios->is_array() || at >= ratios->size()) {
        fail("csa_compress_ratios has no entry for layer {}", at);
      }
      const auto ratio = json_as<int64_t>((*ratios)[at], "csa_compress_ratios");
      kind = static_cast<size_t>(std::ranges::find(kUsualRates, ratio) - kUsualRates.begin());
      if (kind == kUsualRates.size()) refuse_field("csa_compress_ratios", ratio, "other groups");
    }
    kinds[layer] = static_cast<int64_t>(kind);
  }
  stated.set(kCompression, kinds);
  stated.set(kSparseRate, kUsualRates[kSparseGroups]);
  stated.set(kLongRate, kUsualRates[kLongGroups]);
}

// Latent attention's rows have been read, some from fields that this one ignores.
void read_compressed_fields(const Json& fields, Settings& stated) {
  if (!stated.has(kLayers) || stated[kSparseVariant] != "dsv4_hybrid") return;
  refuse_other_index_scores(fields);
  if (is_on(fields, "csa_dense_mode")) {
    refuse_field("csa_dense_mode", true, "compressed attention with no indexer");
  }
  if (const auto eps = optional_value<double>(fields, "attention_latent_norm_epsilon");
      eps && !same_value(*eps, stated[kNormEps])) {
    refuse_field("attention_latent_norm_epsilon", *eps, "an epsilon that no config can state");
  }
  set_compressed_head(stated, required_value<int64_t>(fields, "v_head_dim"),
                      required_value<int64_t>(fields, "qk_pos_emb_head_dim"));
  read_compression(fields, stated);
  // It scales whatever rope_type says, and never by a magnitude.
  Json rope = fields;
  rope.update({{"rope_type", "yarn"}, {"mscale", 1}, {"mscale_all_dim", 1}});
  read_latent_rope(rope, stated);
}

void write_compressed_rope(const Settings& s, Launch& launch) {
  const Rope rope = rope_of(s);
  const bool yarn = rope.scaling == Rope::Scaling::kYarn;
  launch.fields.update({{"position_embedding_type", "rope"},
                        {"apply_rope_fusion", false},
                        {"rope_type", "yarn"},
                        {"rotary_scaling_factor", yarn ? rope.factor : 1.0}});
  if (!yarn) return;
  write_latent_yarn(rope, launch);
  if (same_value(rope.magnitude(), 1.0)) return;
  launch.refusals.push_back(
      fmt::format("Megatron's compressed attention only rotates, but YaRN's attention_factor is {}",
                  rope.magnitude()));
}

void write_compressed_fields(const Settings& s, Launch& launch) {
  // An entry for each of Megatron's layers, of which every other one has the experts.
  std::vector<int64_t> ratios(static_cast<size_t>(2 * (s[kLayers] + s[kMtpLayers])));
  for (int layer = 0; layer < s[kLayers]; ++layer) ratios[2 * layer] = compression_rate(s, layer);
  launch.fields.update({{"num_query_groups", 1},
                        {"kv_channels", s[kValueDim]},
                        {"qk_head_dim", s[kUnrotatedDim]},
                        {"kv_lora_rank", s[kLatentRank]},
                        {"qk_layernorm", true},
                        {"csa_compress_ratios", ratios},
                        {"dsa_kernel_backend", "none"}});
  write_compressed_rope(s, launch);
  launch.provider.update(
      {{"_target_",
        "megatron.bridge.models.deepseek.deepseek_v4_hybrid_provider."
        "DeepSeekV4HybridModelProvider"},
       {"hybrid_stack_spec", reference_to("megatron.bridge.models.hybrid.hybrid_provider."
                                          "transformer_engine_hybrid_stack_spec")}});
  if (!has_usual_rates(s)) {
    launch.refusals.push_back(
        fmt::format("Megatron compresses groups of 4 and of 128 tokens, but 'compress_rates' has "
                    "{} and {}",
                    s[kSparseRate], s[kLongRate]));
  }
  if (s[kUnrotatedDim] == 0) {
    launch.refusals.emplace_back(
        "Megatron's compressed attention rotates part of a head, but this model rotates all of it");
  }
  if (!launch.hybrid && launch.flavor != MegatronFlavor::kSlime) {
    launch.refusals.emplace_back(
        "Megatron has compressed attention only in a hybrid model; leave out --layer-keys");
  }
  launch.notes.emplace_back(
      "Megatron runs compressed attention at a tensor parallel size of 1 only. dsa_kernel_backend "
      "is none, which runs anywhere; cudnn is faster where its kernels are installed");
}

std::vector<SettingRow> compressed_rows() {
  return {
      {&kHeads, "num_attention_heads", "--num-attention-heads", Row::kSizeFlag},
      {&kLatent, "multi_latent_attention", "--multi-latent-attention", Row::kSizeFlag},
      {&kQueryRank, "q_lora_rank", "--q-lora-rank", Row::kSizeFlag},
      {&kRotatedDim, "qk_pos_emb_head_dim", "--qk-pos-emb-head-dim", Row::kSizeFlag},
      {&kValueDim, "v_head_dim", "--v-head-dim", Row::kSizeFlag},
      {&kOutputBias, "add_bias_linear"},
      {&kSparseVariant, "experimental_attention_variant", "--experimental-attention-variant",
       Row::kOffIfAbsent},
      {&kCompression},
      {nullptr, "csa_compress_ratios", "--csa-compress-ratios"},
      {.setting = &kSparseRate, .when = has_sparse_groups},
      {.setting = &kLongRate, .when = has_long_groups},
      {&kLocalWindow, "csa_window_size", "--csa-window-size"},
      {&kCompressedTheta, "csa_compress_rotary_base", "--csa-compress-rotary-base"},
      {&kOutputGroups, "output_projection_groups", "--output-projection-groups"},
      {&kOutputRank, "output_projection_lora_rank", "--output-projection-lora-rank"},
      {&kIndexHeads, "dsa_indexer_n_heads", "--dsa-indexer-n-heads"},
      {&kIndexDim, "dsa_indexer_head_dim", "--dsa-indexer-head-dim"},
      {&kIndexTopK, "dsa_indexer_topk", "--dsa-indexer-topk"},
      {nullptr, "dsa_kernel_backend", "--dsa-kernel-backend"},
      {nullptr, "rope_type", "--rope-type"},
      {nullptr, "rotary_scaling_factor", "--rotary-scaling-factor"},
      {nullptr, "original_max_position_embeddings", "--original-max-position-embeddings"},
      {nullptr, "apply_rope_fusion", "--no-rope-fusion", Row::kNegated},
      {nullptr, "qk_layernorm", "--qk-layernorm"},
  };
}

Places compressed_places() {
  return {
      {"input_layernorm.weight", "attention.norm"},
      {"self_attention.linear_q_down_proj.weight", "attention.q_down"},
      {"self_attention.q_layernorm.weight", "attention.q_down_norm"},
      {"self_attention.linear_q_up_proj.weight", "attention.q_up", Split::kRows},
      {"self_attention.linear_kv_proj.weight", "attention.kv", Split::kRows},
      {"self_attention.kv_layernorm.weight", "attention.kv_norm"},
      {"self_attention.core_attention.attn_sink", "attention.sinks", Split::kRows},
      {"self_attention.core_attention.compressor.linear_wkv.weight", "compressor.kv"},
      {"self_attention.core_attention.compressor.linear_wgate.weight", "compressor.gate"},
      {"self_attention.core_attention.compressor.ape", "compressor.positions"},
      {"self_attention.core_attention.compressor.norm.weight", "compressor.norm"},
      {"self_attention.core_attention.indexer.linear_wq_b.weight", "indexer.q"},
      {"self_attention.core_attention.indexer.linear_weights_proj.weight", "indexer.weights"},
      {"self_attention.core_attention.indexer.compressor.linear_wkv.weight", "indexer.kv"},
      {"self_attention.core_attention.indexer.compressor.linear_wgate.weight", "indexer.gate"},
      {"self_attention.core_attention.indexer.compressor.ape", "indexer.positions"},
      {"self_attention.core_attention.indexer.compressor.norm.weight", "indexer.norm"},
      {"self_attention.linear_o_group_proj", "attention.out_down"},
      {"self_attention.linear_proj.weight", "attention.out", Split::kColumns},
  };
}

std::vector<ExtraState> compressed_state() {
  return {
      {"input_layernorm", "attention.norm"},
      {"self_attention.linear_q_down_proj", "attention.q_down"},
      {"self_attention.q_layernorm", "attention.q_down_norm"},
      {"self_attention.linear_q_up_proj", "attention.q_up"},
      {"self_attention.linear_kv_proj", "attention.kv"},
      {"self_attention.kv_layernorm", "attention.kv_norm"},
      {"self_attention.core_attention.compressor.linear_wkv", "compressor.kv"},
      {"self_attention.core_attention.compressor.linear_wgate", "compressor.gate"},
      {"self_attention.core_attention.compressor.norm", "compressor.norm"},
      {"self_attention.core_attention.indexer.linear_wq_b", "indexer.q"},
      {"self_attention.core_attention.indexer.linear_weights_proj", "indexer.weights"},
      {"self_attention.core_attention.indexer.compressor.linear_wkv", "indexer.kv"},
      {"self_attention.core_attention.indexer.compressor.linear_wgate", "indexer.gate"},
      {"self_attention.core_attention.indexer.compressor.norm", "indexer.norm"},
      {"self_attention.linear_proj", "attention.out"},
  };
}

}  // namespace

bool has_usual_rates(const Settings& settings) {
  return (!has_sparse_groups(settings) || settings[kSparseRate] == kUsualRates[kSparseGroups]) &&
         (!has_long_groups(settings) || settings[kLongRate] == kUsualRates[kLongGroups]);
}

int64_t compression_rate(const Settings& settings, int layer) {
  const int64_t kind = settings.at(kCompression, layer);
  if (kind == kWindowOnly) return 0;
  return settings[kind == kSparseGroups ? kSparseRate : kLongRate];
}

void set_compressed_head(Settings& settings, int64_t head, int64_t rotated) {
  settings.set(kValueDim, head);
  settings.set(kRotatedDim, rotated);
  settings.set(kUnrotatedDim, head - rotated);
  settings.set(kLatentRank, head - rotated);
}

const Module& modules::compressed_attention() {
  return made_once([] {
    return Module{
        .name = "compressed attention",
        .in_layer = [](const Settings&, int) { return true; },
        .build = build_compressed,
        .check = check_compressed,
        .settings = compressed_rows(),
        .read_fields = read_compressed_fields,
        .write_fields = write_compressed_fields,
        .megatron = compressed_places(),
        .extra_state = compressed_state(),
        .symbols = kCompressionSymbols,
        .symbol = [](const Settings& s,
                     int layer) { return kCompressionSymbols[s.at(kCompression, layer)]; },
    };
  });
}

}  // namespace reloom

#include "models/modules/indexer.h"

#include <algorithm>
#include <optional>

#include "base/made_once.h"
#include "models/builder.h"
#include "models/launch.h"
#include "models/modules/rope.h"

namespace reloom {
namespace {

using Row = SettingRow;

constexpr std::string_view kIndexerCode = "megatron.bridge.models.glm_moe_dsa.";

// A layer of multi-token prediction has its own.
bool has_indexer(const Settings& s, int layer) { return s.at(kSharedIndexers, layer) == 0; }

void build_indexer(const Settings& s, ModelBuilder& model) {
  if (!has_indexer(s, model.layer())) return;
  const int64_t size = s[kIndexDim];
  const Rotated rotated{size, 0, s[kRotatedDim]};
  model.matrix("indexer.q", s[kIndexHeads] * size, s[kQueryRank], {.rotated = rotated});
  model.matrix("indexer.k", size, s[kHidden], {.rotated = rotated});
  model.norm("indexer.k_norm", size).rotated = rotated;
  Parameter& bias = model.tensor("indexer.k_norm.bias", {size}, Use::kVector);
  bias.bias = true;
  bias.rotated = rotated;
  model.matrix("indexer.weights", s[kIndexHeads], s[kHidden], {Use::kMatrix});
}

void check_indexer(const Settings& s) {
  if (s[kQueryRank] == 0) fail("'q_lora_rank' is null, but the indexer's queries come from it");
  if (!has_indexer(s, 0)) fail("the first layer shares an indexer, but no layer comes before it");
  check_index_heads(s);
}

// Megatron numbers its own layers, of which a hybrid model has two for each of these.
IndexerSchedule in_halves(const IndexerSchedule& schedule) {
  return {2 * schedule.period, 2 * std::max<int64_t>(schedule.offset, 1) - 1};
}

void read_indexer_schedule(const Json& fields, Settings& stated) {
  const IndexerSchedule schedule{
      optional_value<int64_t>(fields, "dsa_indexer_topk_freq").value_or(1),
      std::max<int64_t>(optional_value<int64_t>(fields, "dsa_indexer_skip_topk_offset").value_or(0),
                        1)};
  if (schedule.period < 1) {
    fail("dsa_indexer_topk_freq should be positive, not {}", schedule.period);
  }
  // Bridge's own code counts whole layers, and converts the numbers as it builds the model.
  // verl saves the fields of Bridge's own provider, without its name.
  const auto code = optional_value<std::string>(fields, "_target_");
  const bool bridges = code ? code->starts_with(kIndexerCode) : fields.contains("hf_model_id");
  const bool halves = find_value(fields, "layer_symbols") != nullptr && !bridges;
  const int64_t step = halves ? 2 : 1;
  const PerLayer numbered = schedule.shared(step * stated[kLayers]);
  PerLayer shared(static_cast<size_t>(stated[kLayers]));
  for (size_t layer = 0; layer < shared.size(); ++layer) shared[layer] = numbered[step * layer];
  stated.set(kSharedIndexers, shared);
}

void read_indexer_fields(const Json& fields, Settings& stated) {
  if (const Json* layers = find_value(fields, "layer_symbols")) {
    // The letter builds it, with or without the field.
    const auto is_dense = [](const Json& symbols) { return symbols.get<std::string>()[0] != 'D'; };
    if (std::any_of(layers->begin(), layers->end(), is_dense)) {
      refuse_field("hybrid_layer_pattern", *layers, "layers with no sparse attention");
    }
    stated.set(kSparseVariant, "dsa");
  }
  if (!stated.has(kLayers) || stated[kSparseVariant] != "dsa") return;
  refuse_other_index_scores(fields);
  const double eps =
      optional_value<double>(fields, "dsa_indexer_k_norm_epsilon").value_or(stated[kNormEps]);
  // Where the field is missing, Megatron uses the model's, as it does in the latent norms.
  if (!same_value(eps, kIndexNormEps) && !same_value(eps, stated[kNormEps])) {
    refuse_field("dsa_indexer_k_norm_epsilon", eps, "an epsilon that no config can state");
  }
  read_indexer_schedule(fields, stated);
}

std::optional<IndexerSchedule> find_schedule(const PerLayer& shared) {
  const auto first = std::ranges::find(shared, 1);
  if (first == shared.end()) return IndexerSchedule{};
  const IndexerSchedule schedule{std::find(first, shared.end(), 0) - first + 1,
                                 first - shared.begin()};
  if (schedule.shared(std::ssize(shared)) != shared) return std::nullopt;
  return schedule;
}

void write_indexer_fields(const Settings& s, Launch& launch) {
  // The rotation is orthogonal, so it changes no score, and needs a kernel of its own.
  launch.fields.update({{"dsa_indexer_rotate_activation", false},
                        {"dsa_indexer_k_norm_epsilon", kIndexNormEps},
                        {"dsa_indexer_loss_coeff", 0.001},
                        {"dsa_indexer_use_sparse_loss", true}});
  if (!is_on(launch.fields, "bf16")) {
    // Megatron would round the heads' weights to bf16, and so choose other keys.
    launch.fields.update({{"dsa_indexer_weights_proj_output_dtype", "fp32"},
                          {"dsa_indexer_weights_proj_use_quantization", false}});
  }
  launch.provider["cp_comm_type"] = "allgather";
  if (launch.hybrid) {
    launch.provider["_target_"] = fmt::format("{}glm5_provider.GLM5ModelProvider", kIndexerCode);
  } else {
    launch.provider["transformer_layer_spec"] = reference_to(
        "megatron.core.models.gpt.experimental_attention_variant_module_specs."
        "get_transformer_block_with_experimental_attention_variant_spec");
  }
  const std::optional<IndexerSchedule> schedule = find_schedule(s[kSharedIndexers]);
  if (!schedule) {
    launch.refusals.push_back(fmt::format(
        "Megatron shares indexers at regular intervals, but 'indexer_types' has them shared in "
        "layers {}",
        show_shared_indexers(s.value(kSharedIndexers))));
    return;
  }
  if (schedule->period == 1) return;
  launch.fields["dsa_indexer_topk_freq"] = schedule->period;
  launch.fields["dsa_indexer_skip_topk_offset"] = schedule->offset;
  if (!launch.hybrid) return;
  launch.arguments["dsa_indexer_topk_freq"] = in_halves(*schedule).period;
  launch.arguments["dsa_indexer_skip_topk_offset"] = in_halves(*schedule).offset;
}

}  // namespace

std::string show_shared_indexers(const SettingValue& value) { return layers_with(value, 1); }

PerLayer IndexerSchedule::shared(int64_t layers) const {
  PerLayer pattern(static_cast<size_t>(layers));
  for (int64_t layer = 0; layer < layers; ++layer) {
    pattern[layer] = std::max<int64_t>(layer + 1 - offset, 0) % period == 0 ? 0 : 1;
  }
  return pattern;
}

void check_index_heads(const Settings& settings) {
  if (settings[kIndexDim] < settings[kRotatedDim]) {
    fail("'index_head_dim' is {}, but {} values of each head are rotated", settings[kIndexDim],
         settings[kRotatedDim]);
  }
  check_total(settings, settings[kIndexHeads], "heads in the indexer");
}

void refuse_other_index_scores(const Json& fields) {
  const auto require = [&](const char* name, const Json& usual, const char* feature) {
    const Json* value = find_value(fields, name);
    if (value != nullptr && *value != usual) refuse_field(name, *value, feature);
  };
  require("dsa_indexer_mode", "standard", "another indexer");
  require("dsa_indexer_scoring_relu", true, "an indexer with no ReLU");
  require("dsa_indexer_kpool", 1, "an indexer that pools its keys");
}

const Module& modules::indexer() {
  return made_once([] {
    return Module{
        .name = "indexer",
        .in_layer = [](const Settings&, int) { return true; },
        .extends = true,
        .build = build_indexer,
        .check = check_indexer,
        .settings =
            {
                {&kSparseVariant, "experimental_attention_variant",
                 "--experimental-attention-variant", Row::kOffIfAbsent},
                {&kIndexHeads, "dsa_indexer_n_heads", "--dsa-indexer-n-heads"},
                {&kIndexDim, "dsa_indexer_head_dim", "--dsa-indexer-head-dim"},
                {&kIndexTopK, "dsa_indexer_topk", "--dsa-indexer-topk"},
                {&kInterleavedIndex, "dsa_indexer_rope_interleaved",
                 "--dsa-indexer-rope-interleaved"},
                {&kSharedIndexers},
                {nullptr, "dsa_indexer_topk_freq", "--dsa-indexer-topk-freq"},
                {nullptr, "dsa_indexer_skip_topk_offset", "--dsa-indexer-skip-topk-offset"},
                {nullptr, "dsa_indexer_rotate_activation", "--no-dsa-indexer-rotate-activation",
                 Row::kNegated},
                {nullptr, "dsa_indexer_k_norm_epsilon", "--dsa-indexer-k-norm-epsilon"},
                {nullptr, "dsa_indexer_loss_coeff", "--dsa-indexer-loss-coeff"},
                {nullptr, "dsa_indexer_use_sparse_loss", "--dsa-indexer-use-sparse-loss"},
                {nullptr, "dsa_indexer_weights_proj_output_dtype",
                 "--dsa-indexer-weights-proj-output-dtype"},
                {nullptr, "dsa_indexer_weights_proj_use_quantization",
                 "--no-dsa-indexer-weights-proj-use-quantization", Row::kNegated},
            },
        .read_fields = read_indexer_fields,
        .write_fields = write_indexer_fields,
        .megatron =
            {
                {"self_attention.core_attention.indexer.linear_wq_b.*", "indexer.q"},
                {"self_attention.core_attention.indexer.linear_wk.*", "indexer.k"},
                {"self_attention.core_attention.indexer.k_norm.*", "indexer.k_norm"},
                {"self_attention.core_attention.indexer.linear_weights_proj.*", "indexer.weights"},
            },
        .extra_state = {{"self_attention.core_attention.indexer.linear_wq_b", "indexer.q"},
                        {"self_attention.core_attention.indexer.linear_wk", "indexer.k"},
                        {"self_attention.core_attention.indexer.k_norm", "indexer.k_norm"},
                        {"self_attention.core_attention.indexer.linear_weights_proj",
                         "indexer.weights"}},
        .symbols = "D",
    };
  });
}

}  // namespace reloom

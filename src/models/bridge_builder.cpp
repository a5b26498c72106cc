#include "models/bridge_builder.h"

#include <algorithm>
#include <utility>

#include "base/json.h"
#include "models/place.h"

namespace reloom {

void split_for_builder(const BridgeBuilder& classes, Json& model) {
  constexpr std::string_view kOuterFields =
      "hybrid_layer_pattern hybrid_stack_spec make_vocab_size_divisible_by position_embedding_type "
      "rope_scaling rope_scaling_factor rotary_base rotary_percent seq_len_interpolation_factor "
      "seq_length share_embeddings_and_output_weights transformer_layer_spec vocab_size";
  Json outer = {{"_target_", classes.config}, {"_builder_", classes.builder}};
  for (const std::string_view fields : {kOuterFields, classes.own_fields}) {
    for (const std::string_view field : words_of(fields)) {
      if (!model.contains(field)) continue;
      outer[field] = std::move(model[field]);
      model.erase(field);
    }
  }
  // What Bridge sets for every builder. The last asks the machine that loads it.
  model.emplace("attention_softmax_in_fp32", false);
  model.emplace("cross_entropy_loss_fusion", true);
  model.emplace("deallocate_pipeline_outputs", true);
  model["gradient_accumulation_fusion"]["_target_"] =
      "megatron.bridge.utils.fusions.can_enable_gradient_accumulation_fusion";
  model["_target_"] = classes.transformer;
  outer["transformer"] = std::move(model);
  model = std::move(outer);
}

}  // namespace reloom

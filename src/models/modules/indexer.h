#pragma once

#include "models/module.h"
#include "models/modules/latent_attention.h"

// Sparse attention: a few small heads score the earlier keys, and attention sees only the best.
namespace reloom {

// Compressed attention's indexer shares the first four.
inline constexpr Text kSparseVariant("kind of sparse attention", "none");  // Megatron's word.
inline constexpr Size kIndexHeads("index_n_heads");
inline constexpr Size kIndexDim("index_head_dim");  // Its rotated values come first.
inline constexpr Size kIndexTopK("index_topk");

inline constexpr Switch kInterleavedIndex("indexer_rope_interleave");
// 1 for a layer that has no indexer, and sees the keys that the one before it does.
std::string show_shared_indexers(const SettingValue& value);
inline constexpr Pattern kSharedIndexers("layers that share an indexer", show_shared_indexers);

// Of the LayerNorm of its keys. No config states it.
constexpr double kIndexNormEps = 1e-6;

// The first `offset` layers have an indexer, and then every `period`th.
struct IndexerSchedule {
  std::int64_t period = 1;
  std::int64_t offset = 0;

  [[nodiscard]] PerLayer shared(std::int64_t layers) const;
};

// Throws unless an indexer's heads are few enough, and can hold the rotated values.
void check_index_heads(const Settings& settings);
// Refuses the Megatron fields that give either kind of indexer other maths.
void refuse_other_index_scores(const Json& fields);

namespace modules {
const Module& indexer();
}  // namespace modules

}  // namespace reloom

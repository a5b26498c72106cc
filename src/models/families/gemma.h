#pragma once

#include <string>

#include "models/families/rows.h"

// Rows that the Gemma families share.
namespace reloom {

// The sizes, GELU, the norms of q and k, the scaled embedding, the window and the layers' types.
ConfigRow gemma_keys();
// A cap that is null where there is none.
ConfigRow cap_key(const Real& cap, std::string_view name);
ConfigRow gemma3_keys();
ConfigRow gemma4_keys();

// The outer `tie_word_embeddings`, which transformers obeys.
ConfigRow outer_tie();
// The object `name`, of that model_type. With `present`, a config may have none.
ConfigRow tower_keys(std::string_view name, std::string_view type, const Module& tower,
                     const Switch* present = nullptr);
// For a row with `image_token_id`, which Gemma 3's configs spell `image_token_index`.
ConfigRow with_image_token_index(const ConfigRow& row);

// For Family::beyond. A config may be that of an encoder, or have other towers.
std::string beyond_gemma(const Json& config);
std::string beyond_gemma4(const Json& config);

// Within the language model, but for the `head`. `own` rows come first.
Places gemma_names(std::string_view head, Places own = {});
Places gemma4_names(Places towers = {});
// Where Gemma 4 has its norms in Megatron-Bridge, whose dense layers fuse none.
Places gemma4_places();
// Gives Megatron-Bridge's multimodal providers the config's special tokens, and its towers their
// dtype.
void finish_gemma_provider(const Json& config, Json& provider);

}  // namespace reloom

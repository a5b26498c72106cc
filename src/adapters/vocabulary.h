#pragma once

#include <cstdint>

#include "adapters/changes.h"

// An adapter that was trained after resize_token_embeddings.
namespace reloom {

// The rows of the embedding. 0 for a carried model in which no name shows one.
int64_t count_tokens(const Model& model);

// Gives `base` as many tokens as the adapter's embedding and head have, or as its trainable tokens
// need. New rows start as the adapter has them, so that they do not count as its update.
void take_adapters_vocabulary(const AdapterSettings& settings, const Container& tensors,
                              Checkpoint& base);

// Throws unless the changes give values to all the rows that `resized` has beyond those of `base`.
void require_new_rows(const Model& base, const Model& resized, const Changes& changes);

}  // namespace reloom

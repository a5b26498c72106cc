#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "adapters/changes.h"

namespace reloom {

// An adapter can change a tied embedding and head in different ways. Then no tied model computes
// what was trained.

constexpr std::string_view kUntiedNote =
    "the adapter changes the tied embedding and head differently, so they are no longer tied";

// The weights as those of `model`, whose head reads the values of its embedding.
Checkpoint with_tied_copy(const Checkpoint& tied, const std::shared_ptr<const Model>& model,
                          size_t embedding, size_t head);

// The same weights, with the head as a parameter of its own.
Checkpoint untied(const Checkpoint& tied);

// Adds to the changes of an untied model those that the tie implied in training.
void spread_over_tie(size_t embedding, size_t head, const AdapterSettings& settings,
                     Changes& changes);

// Of those, the trainable tokens alone.
void spread_tokens_over_tie(size_t embedding, size_t head, Changes& changes);

// Removes the changes to the head, and says whether they were the same as the embedding's.
bool drop_head(Changes& changes, size_t embedding, size_t head);

// The same changes for the tied model, if they treat the embedding and the head alike.
std::optional<Changes> retie(Changes changes, const Model& model, const Model& tied);

}  // namespace reloom

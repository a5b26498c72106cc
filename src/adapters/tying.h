#pragma once

#include "adapters/changes.h"

namespace reloom {

// An adapter can change a tied embedding and head in different ways. Then no tied model computes
// what was trained.

// The same weights, with the head as a parameter of its own.
Checkpoint untied(const Checkpoint& tied);

// Adds to the changes of an untied model those that the tie implied in training.
void spread_over_tie(const Model& model, const AdapterSettings& settings, Changes& changes);

// The same changes for the tied model, if they treat the embedding and the head alike.
std::optional<Changes> retie(Changes changes, const Model& model, const Model& tied);

}  // namespace reloom

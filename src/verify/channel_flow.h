#pragma once

#include <optional>

#include "models/model.h"

// Which parameters take whose outputs with nothing but products between, so that a factor can move
// from the one to the other. In a carried model, this goes by transformers' habits of naming.
namespace reloom {

// The matrix whose columns take this one's rows: the output's for v, and down for a gated up.
std::optional<size_t> taker_of_rows(const Model& model, size_t matrix);

// Whether a matrix's columns may take a norm's outputs.
bool may_take_norm(const Model& model, size_t matrix, size_t norm);

// Whether a second matrix of its layer takes the same inputs as one that takes a norm's.
bool shares_inputs(const Model& model, size_t matrix, size_t other);

// The vector that is added to the outputs of a matrix or a norm.
std::optional<size_t> added_to(const Model& model, size_t parameter);

}  // namespace reloom

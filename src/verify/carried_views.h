#pragma once

#include <memory>
#include <span>
#include <vector>

#include "source/checked_reader.h"

// Other ways to see a carried model's tensors. Each source here reads through those that it is made
// from, which must outlive it.
namespace reloom {

// Whether its last two axes are its rows and columns, so that turned_source() can take it.
bool can_turn(const Parameter& parameter);

// With the last two axes of these tensors exchanged.
std::shared_ptr<const Source> turned_source(const Source& source,
                                            std::span<const size_t> parameters);

// Floating-point tensors as the stacks of matrices, matrices and vectors that diagnosis knows. That
// decides which statistics suit each, and no finding rests on it without the values' evidence.
std::vector<Parameter> diagnosed_forms(const Model& model, std::span<const size_t> parameters);

// Those of the reader's tensors that `forms` names, in those forms.
std::shared_ptr<const Source> viewed_source(CheckedReader& reader, std::vector<Parameter> forms);

// `source`, with the values that a view has for these of the view's parameters.
std::shared_ptr<const Source> with_values_of(const Source& source, CheckedReader& view,
                                             std::span<const size_t> parameters);

}  // namespace reloom

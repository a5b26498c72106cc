#pragma once

#include <span>

// DoRA's arithmetic. Squares are summed in f64 and in a fixed order.
namespace reloom {

// What gives this length to a vector with this sum of squares. A vector of zeros stays so.
float scale_to(float length, double squares);

void set_length(std::span<float> line, float length);

// `lines` are each as long as `sums`, which has one for each column.
void add_squares(std::span<const float> lines, std::span<double> sums);

}  // namespace reloom

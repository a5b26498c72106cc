#pragma once

#include "models/modules/rope.h"
#include "runtime/activations.h"
#include "tensor/piece.h"

namespace reloom {

// RoPE for the first `positions` positions. Frequencies and angles are rounded to fp32 step by step
// as in transformers, since exact ones would drift away from the trained ones along the sequence.
class Rotary {
 public:
  // It turns the values of a head in `rotated`. An `interleaved` pair is two neighbours.
  Rotary(const Rope& rope, Range rotated, bool interleaved, int64_t positions);

  void rotate(float* head, int64_t position) const { turn(head, position, 1); }
  void rotate_back(float* head, int64_t position) const { turn(head, position, -1); }

 private:
  void turn(float* head, int64_t position, float sense) const;

  int64_t first_;  // Where in a head the rotated values begin.
  bool interleaved_;
  Activations turns_;  // For each position, the cosines and then the sines.
};

}  // namespace reloom

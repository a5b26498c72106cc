#pragma once

#include "checkpoint/checkpoint.h"
#include "containers/container.h"
#include "models/modules/score_head.h"

namespace reloom {

// Gives a family's model this score head, in place of any that it has. `tensors` are the head's,
// under Hugging Face's names.
void put_head(const ScoreHead& head, const Container& tensors, Checkpoint& checkpoint);

// PEFT saves a classifier's `score` whole, and its base is often a language model. If the adapter
// has one, the base gets it.
void take_adapters_head(const Container& adapter, Checkpoint& base);

}  // namespace reloom

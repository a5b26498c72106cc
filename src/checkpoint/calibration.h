#pragma once

#include <memory>
#include <span>

#include "checkpoint/checkpoint.h"

// Scales of activations and of the KV cache, which calibration found. They are no parameters, and
// mean something only beside the weights and the quantization_config that they were made for.
namespace reloom {

// Moves them from the container to the checkpoint, if a dialect of these codecs names any.
void take_calibration(std::span<const CodecPtr> declared, Container& container,
                      Checkpoint& checkpoint);

// Each of the checkpoint's as a parameter. There must be some.
std::shared_ptr<const Source> calibration_source(const Checkpoint& checkpoint);

// The checkpoint's, under the names of a layout that keeps its quantization.
Container kept_calibration(const Checkpoint& checkpoint, const Layout& layout);

// For an output that has none of the checkpoint's.
std::string lost_calibration_note(const Checkpoint& checkpoint);

}  // namespace reloom

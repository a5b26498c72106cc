#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "adapters/rounding.h"
#include "base/runner.h"
#include "checkpoint/checkpoint.h"

// How much of an adapter's update is left once the merged weights are rounded.
namespace reloom {

// Below this, much of what training did has been rounded away.
constexpr double kLeastSurvival = 0.9;

// The share that is left, measured along the update, to about 0.01. It reads the adapter and a
// sample of the base. Empty without an adapter, or if its update is zero.
std::optional<double> estimate_survival(const Checkpoint& checkpoint, const Roundings& roundings,
                                        Runner& runner);

// Throws if that is too little. `remedy` ends the message.
std::optional<double> require_survival(const Checkpoint& checkpoint, const Roundings& roundings,
                                       std::string_view remedy, Runner& runner);

// Whether the user chose what values are rounded to, and so accepts the loss.
bool names_rounding(const Target& target);

// For a target's tensors: refuses too great a loss unless the target names its rounding, and
// otherwise returns a note. Quantized tensors are left out, since writing measures those in full.
std::optional<std::string> check_survival(const Checkpoint& checkpoint, const Target& target,
                                          std::span<const OutputTensor> tensors, Runner& runner);

}  // namespace reloom

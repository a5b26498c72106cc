#pragma once

#include <string>
#include <string_view>

#include "open/opening.h"

// Opening a model without a family: see docs/carried.md.
namespace reloom {

// As a clause. Empty if a family describes the model.
std::string reason_to_carry(const StatedSettings& config, const Supplied& supplied);

// The same for the quantization of a family's safetensors, which `stored` describes.
std::string reason_not_to_decode(const fs::path& folder, const Container& container,
                                 const StatedSettings& stored, const Json& config);

// Whether any tensor looks quantized, by its dtype or its name.
bool holds_codes(const Container& container);

// A trainer that decodes a quantized model to train it keeps the config that it started from.
void drop_stale_quantization(const Container& container, Json& config, Checkpoint& checkpoint);

// How a container came about.
enum class SavedBy : std::uint8_t {
  kExport,   // As a loader expects it.
  kTrainer,  // From a state dict, and the config may be that of the model it started from.
};

// Sets the checkpoint's source, config, inputs and what is said of it.
void bind_carried(Checkpoint& checkpoint, Json config, Container container, SavedBy saved_by,
                  const std::string& reason, const Supplied& supplied);

}  // namespace reloom

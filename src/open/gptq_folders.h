#pragma once

#include <optional>
#include <string_view>

#include "base/json_fwd.h"
#include "checkpoint/checkpoint.h"

// The habits of AutoGPTQ and AutoAWQ, from before transformers had a `quantization_config`.
namespace reloom {

// The one file of weights, if the folder has it under AutoGPTQ's name for it.
std::optional<fs::path> gptq_weights_file(const fs::path& folder);

// Gives a config that has no quantization_config the one in those tools' own file.
void take_gptq_settings(const fs::path& folder, const Container& container, Json& config);

// GPTQModel packs an embedding as it is, and a linear layer transposed.
bool is_packed_embedding(std::string_view key);

// Takes out the biases of zeros that AutoGPTQ saves for layers that have none.
void set_aside_zero_biases(const Layout& layout, Container& container, Checkpoint& checkpoint);

// Of either sign. The elements are little-endian floats.
bool holds_only_zeros(const ContainerTensor& tensor);

}  // namespace reloom

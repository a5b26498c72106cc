#pragma once

#include <string>
#include <string_view>

#include "adapters/adapter_tensors.h"

// PEFT's trainable tokens. Despite its name, the tensor holds the rows themselves.
namespace reloom {

constexpr std::string_view kTokensEnding = ".trainable_tokens_delta";

// `entry` is that tensor of `module`, whose weight is this parameter.
TrainedRows view_trained_rows(const AdapterSettings& settings, const std::string& module,
                              const AdapterTensors::Entry& entry, const Model& model,
                              size_t parameter);

// Throws unless there are rows for each module that the config gives tokens. A tied head may share
// the embedding's.
void require_trained_rows(const AdapterSettings& settings, const Container& tensors, bool tied);

}  // namespace reloom

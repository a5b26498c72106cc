#pragma once

#include <string_view>

namespace reloom {

// LLaMA-Factory keeps a value head apart from the model's weights.
constexpr std::string_view kValueHeadFile = "value_head.safetensors";
// The key of Checkpoint::details that names the file, if the head came from one.
constexpr std::string_view kValueHeadDetail = "value head's file";

}  // namespace reloom

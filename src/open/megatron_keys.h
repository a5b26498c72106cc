#pragma once

#include "base/file.h"
#include "models/model.h"

namespace reloom {

// What decides the keys that a Megatron model asks a checkpoint for.
struct KeyRequest {
  bool per_layer = false;
  bool transformer_engine = true;
};

// Throws if `path` is a torch_dist checkpoint that lacks a weight of the model under those keys.
void check_megatron_keys(const fs::path& path, const Model& model, const KeyRequest& request);

}  // namespace reloom

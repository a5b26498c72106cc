#pragma once

#include <string>
#include <vector>

#include "layouts/layout.h"
#include "layouts/megatron/options.h"

namespace reloom {

// How a Megatron layout is cut into the records of a torch_dist checkpoint.

struct Record {
  size_t tensor = 0;
  Box box;
};

// A loader reads whole records, so they are cut where ranks' shares end: at each layer, expert and
// gate or up half, and dense matrices in eight along their TP axis. In file order, layer by layer.
std::vector<Record> megatron_records(const Model& model, const Layout& layout);

// The `_extra_state` objects that some Megatron model asks for. A missing one fails the load, and
// one too many does not, so these cover the local spec and Transformer Engine both.
std::vector<std::string> megatron_extra_state_keys(const Model& model, LayerKeys keys);

}  // namespace reloom

#pragma once

#include "base/json_fwd.h"
#include "layouts/megatron/options.h"
#include "models/model.h"

// Megatron's hybrid models give each module a layer of its own, and list them in a pattern such as
// "GEGE*E/*E". Modules know nothing of it: their fields count the model's own layers.
namespace reloom {

struct Launch;

// Whether Megatron holds the model so under these keys.
bool is_hybrid(const Model& model, LayerKeys keys);

// Whether the family has each kind of layer that the trainer's pattern lists, if it has a pattern.
bool has_stated_layers(const Json& fields, const Family& family);

// A trainer's fields as they would be for the model's own layers. "layer_symbols" then lists each
// layer's letters. The same fields if the trainer's model is no hybrid, or `family` cannot be one.
Json fields_by_own_layers(const Json& fields, const Family* family);
// Sets which modules each layer has, from such fields.
void read_layer_symbols(const Json& fields, Settings& stated);

// Turns what the modules wrote into a hybrid model's fields.
void write_hybrid_fields(const Model& model, Launch& launch);

}  // namespace reloom

#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "models/model.h"
#include "tensor/dtype.h"

// A carried model has no family: each of its tensors is a parameter, under its own name.
namespace reloom {

struct CarriedTensor {
  std::string name;
  Dims shape;
};

// The parameters are in the order of their names, with numbers by value.
std::shared_ptr<const Model> carried_model(const Json& config, std::vector<CarriedTensor> tensors);

// Every key of the config that may bear on the model, with nested ones as "text_config.head_dim".
Settings carried_settings(const Json& config);

// The part of a config that describes the language model.
const Json& text_config(const Json& config);

// Whether it describes a model of several parts, such as a vision tower and a decoder.
bool has_nested_config(const Json& config);

// Whether the config has a model_type that some family answers to.
bool has_family(const Json& config);

// Whether it says that the head is the embedding. Each class has a default of its own.
bool ties_head(const Json& config);

// Whether the config, or a nested one, says that the weights are quantized.
bool declares_quantization(const Json& config);
void erase_quantization(Json& config);
// Makes `config` say of that what `stored` does.
void take_quantization(const Json& stored, Json& config);

// Masks, positions and tables of tokens have the other dtypes that are not computed with.
inline bool may_hold_codes(DType dtype) {
  return !is_weight_dtype(dtype) && dtype != DType::kBool && size_of(dtype) < 8;
}

inline bool is_narrow_float(DType dtype) {
  return size_of(dtype) == 1 && name_of(dtype).starts_with('f');
}

// States the dtype, also in each nested config that states one.
void write_dtype(std::string_view dtype, Json& config);

}  // namespace reloom

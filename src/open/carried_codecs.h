#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "codecs/format.h"
#include "containers/container.h"

namespace reloom {

// The quantized tensors of a model without a family, which only their planes show.
struct CarriedCodecs {
  struct Tensor {
    CodecPtr codec;
    Dims shape;  // In values.
  };

  std::vector<CodecPtr> declared;
  std::map<std::string, Tensor, std::less<>> tensors;  // By the names of their values.
  std::set<std::string, std::less<>> planes;           // Of them all.
  // Why every plane must move as bytes, though Reloom reads the config. There are no tensors then.
  std::string obstacle;
};

// All of them or none, since one config describes them. A plane that is missing, or that belongs
// to no codes, is an error.
CarriedCodecs find_carried_codecs(const Json& config, const Container& container);

}  // namespace reloom

#pragma once

#include <string>

#include "base/json_fwd.h"
#include "containers/pickle_reader.h"

namespace reloom::pickle {

// Both use the spelling that read_torch_object documents.
Json to_json(const Document& document);
std::string from_json(const Json& value);

}  // namespace reloom::pickle

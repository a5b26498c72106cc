#include "base/error.h"

#include "base/text.h"

namespace reloom {

void throw_error(std::string_view message) { throw Error(printable(message)); }

}  // namespace reloom

#include "base/error.h"

#include "base/text.h"

namespace reloom {

void throw_error(std::string_view message) { throw Error(printable(message)); }

void throw_in_context(std::string_view context, const Error& error) {
  const std::string message = printable(fmt::format("{}: {}", context, error.what()));
  if (dynamic_cast<const SystemError*>(&error) != nullptr) throw SystemError(message);
  throw Error(message);
}

}  // namespace reloom

#include "containers/bytes.h"

#include <algorithm>

#include "base/json.h"

namespace reloom {

bool is_utf8(std::string_view text) {
  if (std::ranges::all_of(text, [](unsigned char c) { return c < 0x80; })) return true;
  // The two handlers differ only on invalid bytes.
  const Json value(text);
  return value.dump(-1, ' ', false, Json::error_handler_t::replace) ==
         value.dump(-1, ' ', false, Json::error_handler_t::ignore);
}

}  // namespace reloom

#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>
#include <utility>

#include "reloom/error.h"

namespace reloom {

// The system refused a file operation. The input may be fine, so it is worth trying again.
class SystemError : public Error {
 public:
  using Error::Error;
};

// Throws Error. Control characters in `message` are escaped, as it may quote a stranger's file.
[[noreturn]] void throw_error(std::string_view message);

template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw_error(fmt::format(format, std::forward<Args>(args)...));
}

[[noreturn]] void throw_in_context(std::string_view context, const Error& error);

// Runs `action`, and puts `context` (a file or tensor name) in front of any Error from it.
template <typename Action>
decltype(auto) in_context(std::string_view context, Action&& action) {
  try {
    return std::forward<Action>(action)();
  } catch (const Cancelled&) {
    throw;
  } catch (const Error& error) {
    throw_in_context(context, error);
  }
}

}  // namespace reloom
